"""A full disk refuses the write, and leaves every way out open."""

import errno
import os
import random

import pytest
from support.disks import fill, holds
from workspaces import Workspace, eventually

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@pytest.fixture(params=["tmpfs", "ext4"])
def small(request, disks, ws):
    """A workspace whose store is on a disk of 32 MiB."""
    disks.mount(ws.root / "state", request.param, 32)
    return ws


@pytest.fixture
def tiny(disks, ws):
    disks.mount(ws.root / "state", "tmpfs", 32)
    return ws


def is_said_to_be_full(ws):
    return any("is full" in warning for warning in ws.client.status()["warnings"])


def test_a_write_is_refused_and_undo_still_works(small):
    for name in ("big", "f", "g"):
        (small / name).write_bytes(noise(100_000, name))
    before = small.tree()
    small.mount().turn("echo b >f; rm g")
    after = small.tree()
    filler = fill(small.root / "state")
    for change in (lambda: (small / "big").write_text("x"), (small / "big").unlink):
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            change()
    assert small.tree() == after
    assert "no room to save big" in small.cowfs("status").stderr + small.cowfs("status").stdout
    assert small.client.undo()["outcome"] == "done"
    assert small.tree() == before
    filler.unlink()
    small.turn("rm big")
    assert not is_said_to_be_full(small)
    assert small.client.undo()["outcome"] == "done"
    assert small.tree() == before
    assert small.client.check()["ok"]


@pytest.mark.parametrize("stop", [Workspace.unmount, Workspace.kill_daemon])
def test_every_command_works_on_a_disk_that_filled_up_while_nothing_ran(tiny, stop):
    tiny.sh("echo a >f")
    tiny.mount().turn("echo b >f")
    tiny.client.begin()
    tiny.sh("echo c >f")
    stop(tiny)
    fill(tiny.root / "state")
    assert is_said_to_be_full(tiny)
    assert tiny.client.undo()["outcome"] == "done"
    fill(tiny.root / "state")
    tiny.mount()
    assert tiny.client.undo()["outcome"] == "done"
    tiny.unmount()
    assert tiny.sh("cat f") == "a"
    tiny.client.gc()
    assert tiny.client.check()["ok"]


def test_a_first_mount_on_a_full_disk_says_so(tiny):
    fill(tiny.root / "state")
    assert tiny.json("mount", status=1)["error"]["code"] == "store_full"


def test_gc_gives_disk_back_with_no_room_for_a_copy(small, monkeypatch):
    (small / "f").write_bytes(noise(MIB))
    small.mount()
    trees = {}
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        for number in range(1, 40):
            trees[number] = small.tree()
            with small.client.turn():
                (small / "f").write_bytes(noise(MIB, number))
    small.kill_daemon()
    fill(small.root / "state")
    kept = len(trees) * 2 // 3
    monkeypatch.setenv("COWFS_KEEP_TURNS", str(kept))
    collected = small.client.gc()
    assert collected["store_size"] < collected["size_before"] - 3 * MIB
    small.mount()
    assert not is_said_to_be_full(small)
    oldest = len(trees) - kept + 1
    assert small.client.restore(oldest)["outcome"] == "done"
    assert small.tree() == trees[oldest]
    assert small.client.check()["ok"]


@pytest.mark.parametrize("chunked", [False, True])
def test_purge_erases_on_a_full_disk(small, chunked):
    secrets = [noise(size, size) for size in (300, 50_000)]
    for number in range(9):
        (small / f"ballast{number}").write_bytes(noise(MIB, number))
    before = small.tree()
    small.mount().turn("rm ballast*")
    with small.client.turn():
        for number, secret in enumerate(secrets):
            (small / f"secret{number}").write_bytes(secret)
    small.client.undo()
    if chunked:
        small.unmount()
    assert all(holds(small.root / "state", secret[100:132]) for secret in secrets)
    fill(small.root / "state")
    assert small.client.purge(all=True)["purged"] == 2
    assert [holds(small.root / "state", secret[100:132]) for secret in secrets] == [[], []]
    assert small.client.undo(1)["outcome"] == "done"
    assert small.tree() == before
    assert small.client.check()["ok"]


def test_an_undo_with_no_room_for_its_quarantine_destroys_nothing(tiny):
    tiny.sh("echo a >f")
    tiny.mount().turn("head -c 10M /dev/urandom >made; rm f")
    made = (tiny / "made").read_bytes()
    filler = fill(tiny.root / "state")
    report = tiny.client.undo()
    assert (report["outcome"], [each["path"] for each in report["failures"]]) == ("partial", ["made"])
    assert ((tiny / "made").read_bytes(), (tiny / "f").read_text()) == (made, "a\n")
    filler.unlink()
    assert tiny.client.undo()["outcome"] == "done"
    assert os.listdir(tiny.path) == ["f"]


def test_a_failed_large_save_gives_its_room_back(tiny):
    (tiny / "big").write_bytes(noise(40 * MIB))
    tiny.mount()
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (tiny / "big").unlink()
    eventually(lambda: tiny.client.status()["store_size"] < 6 * MIB)


def test_a_setting_lets_writes_go_on_as_partial_coverage(tiny, monkeypatch):
    monkeypatch.setenv("COWFS_WHEN_FULL", "unrecorded")
    tiny.sh("echo a >f; head -c 1M /dev/urandom >big")
    with tiny.mount().client.turn():
        tiny.sh("echo b >f")
        fill(tiny.root / "state")
        tiny.sh("echo new >big")
    shown = tiny.client.show()
    assert (shown["coverage"], [gap["paths"] for gap in shown["gaps"]]) == ("partial", [["big"]])
    assert tiny.client.undo()["outcome"] == "partial"
    assert tiny.sh("cat f big") == "a\nnew"


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_restore_that_fills_the_workspaces_disk_loses_nothing(disks, root, kind):
    disks.mount(root / "disk", kind, 32)
    ws = Workspace(root / "disk")
    try:
        for name in ("deleted", "replaced", "shortened", "overwritten"):
            (ws / name).write_bytes(noise(2 * MIB, name))
        before = ws.tree()
        ws.mount().turn(
            "rm deleted; echo new >t; mv t replaced; echo new >shortened;"
            "echo new | dd of=overwritten conv=notrunc status=none"
        )
        after = ws.tree()
        filler = fill(ws.out)
        os.truncate(filler, filler.stat().st_size - MIB)
        report = ws.client.undo()
        assert report["outcome"] == "partial"
        assert sorted(each["path"] for each in report["failures"]) == ["deleted", "replaced", "shortened"]
        assert ws.tree() == {**after, b"overwritten": before[b"overwritten"]}
        filler.unlink()
        assert ws.client.undo()["outcome"] == "done"
        assert ws.tree() == before
    finally:
        ws.close()
