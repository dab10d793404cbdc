"""An operation that C has recorded is cut short, by a kill or by a failing system call."""

import os
from pathlib import Path

import pytest

WRAPPED = ["openat64", "mkdirat", "unlinkat", "linkat", "renameat"]


@pytest.fixture
def tripwire(ws, build, declined, monkeypatch):
    """The file that arms tripwire.c in the daemons of this test."""
    flags = [f"-Wl,--wrap={call}" for call in WRAPPED]
    monkeypatch.setenv("SHORTCUTS_BUILD", str(build(Path(__file__).with_name("tripwire.c"), *flags)))
    monkeypatch.setenv("TRIPWIRE", str(ws.out / "tripwire"))
    return ws.out / "tripwire"


def take_a_lease(ws):
    (ws / "leased").mkdir()
    (ws / "leased").rmdir()


def save(ws, name):
    (ws / "temporary").write_text("saved")
    (ws / "temporary").rename(ws / name)


@pytest.mark.parametrize("event", [pytest.param("before", marks=pytest.mark.slow), "after", "fail"])
def test_it_happens_once_and_can_be_undone(ws, tripwire, event):
    ws.sh("mkdir empty; for f in deleted first second; do echo $f >$f; done")
    before = ws.mount().tree()
    calls = [
        ("openat64", lambda: (ws / "new").touch(exist_ok=False)),
        ("mkdirat", (ws / "directory").mkdir),
        ("unlinkat", (ws / "empty").rmdir),
        ("renameat", (ws / "deleted").unlink),
        ("linkat", lambda: save(ws, "first")),
        ("renameat", lambda: save(ws, "second")),
    ]
    with ws.client.turn():
        for call, change in calls:
            take_a_lease(ws)
            tripwire.write_text(f"{event} {call}")
            change()
            assert not tripwire.exists(), f"C never came to {call}"
            ws.client.close()
    after = ws.tree()
    assert sorted(after) == [b"directory", b"first", b"new", b"second"]
    assert ws.sh("cat first second; stat -c %h first second").split() == ["savedsaved1", "1"]
    assert ws.client.status()["restarts"] == (0 if event == "fail" else len(calls))
    assert ws.client.check()["problems"] == []
    for take_back, expected in ((ws.client.undo, before), (ws.client.redo, after)):
        assert take_back()["outcome"] == "done"
        assert ws.tree() == expected


def test_files_that_c_made_or_deleted_stay_open_across_a_kill(ws, declined):
    ws.sh("echo old >old")
    before = ws.mount().tree()
    with ws.client.turn(), open(ws / "old") as old:
        take_a_lease(ws)
        (ws / "d").mkdir()
        with open(ws / "d/temporary", "wb", buffering=0) as new:
            (ws / "d/temporary").rename(ws / "d/new")
            (ws / "old").unlink()
            assert declined() == {"make": 1}
            ws.crash_daemon()
            new.write(b"new")
        os.posix_fadvise(old.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert (old.read(), (ws.under / "d/new").read_text()) == ("old\n", "new")
    assert ws.client.undo()["outcome"] == "done"
    assert ws.tree() == before
