"""Programs that hold locks underneath, make nameless files, or watch for changes."""

import contextlib
import fcntl
import os
import sqlite3
import subprocess
import sys

import lmdb
import pytest
from support.scenes import done
from workspaces import eventually


def test_a_database_that_is_open_underneath_keeps_its_log(both):
    with contextlib.closing(sqlite3.connect(both / "db", isolation_level=None)) as app:
        app.executescript("pragma journal_mode=wal; create table t(x); insert into t values (1)")
        flags = [] if both.accelerated else ["--no-accelerator"]
        script = (
            "! sqlite3 db 'insert into t values (9)' || exit 1; ! rm db-wal || exit 1; "
            "! mv db x || exit 1; ! touch db-journal || exit 1; touch other"
        )
        said = both.cowfs("run", *flags, "--", "bash", "-ec", script).stderr
        assert f"process {os.getpid()}" in said
        app.execute("insert into t values (2)")
        assert both.sh("ls; sqlite3 db 'select x from t'").split() == [
            "db",
            "db-shm",
            "db-wal",
            "other",
            "1",
            "2",
        ]


def test_an_lmdb_environment_that_is_open_underneath_is_left_alone(ws):
    with lmdb.open(str(ws / "env")):
        ws.mount().turn("! truncate -s 0 env/data.mdb || exit 1; ! rm env/data.mdb")
        assert {each["cause"] for each in ws.client.show(1)["refused"]} == {"locked"}
    ws.turn("rm -r env")


def test_a_lock_taken_midway_stops_a_writer_until_it_is_released(both):
    both.mount()
    with open(both / "f", "wb", buffering=0) as writer, open(both.under / "f", "r+b") as holder:
        writer.write(b"1")
        writer.write(b"2")
        fcntl.lockf(holder, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="busy"):
            writer.write(b"x")
        fcntl.lockf(holder, fcntl.LOCK_UN)
        writer.write(b"3")
    assert (both / "f").read_bytes() == b"123"


def test_a_nameless_file_enters_history_when_it_is_linked(ws):
    before = ws.mount().tree()
    directory = os.open(ws.path, os.O_RDONLY)
    with ws.client.turn():
        kept, dropped = (os.open(ws.path, os.O_TMPFILE | os.O_RDWR, 0o640) for _ in range(2))
        os.write(dropped, b"gone")
        os.write(kept, b"one")
        os.setxattr(kept, "user.a", b"b")
        assert (os.listdir(ws.path), os.fstat(kept).st_nlink, os.pread(dropped, 9, 0)) == ([], 0, b"gone")
        os.link(f"/proc/self/fd/{kept}", "n", dst_dir_fd=directory, follow_symlinks=True)
        os.write(kept, b"two")
    for fd in (kept, dropped, directory):
        os.close(fd)
    after = ws.tree()
    assert ((ws / "n").read_text(), ws.client.show()["coverage"]) == ("onetwo", "full")
    done(ws.client.undo())
    assert ws.tree() == before
    done(ws.client.redo())
    assert ws.tree() == after


@contextlib.contextmanager
def watching(ws, *paths):
    """Yields a function that returns the events so far, as "EVENT path"."""
    log = ws.out / "events"
    command = ["inotifywait", "-m", "--format", "%e %w%f", "-o", log, *paths]
    with subprocess.Popen(command, cwd=ws.path, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert "Watches established.\n" in iter(watcher.stderr.readline, "")
            yield lambda: {line.replace(",ISDIR", "") for line in log.read_text().splitlines()}
        finally:
            watcher.kill()


def test_watchers_hear_of_edits_underneath(both):
    both.sh("echo a | tee seen unseen gone; mkdir d")
    both.mount().sh("cat seen; stat d")
    with watching(both, ".") as heard:
        both.sh("echo b >seen; echo b >unseen; rm gone; echo n >new; mv d e", cwd=both.under)
        expected = {"MODIFY ./seen", "MODIFY ./unseen", "DELETE ./gone", "CREATE ./new"}
        eventually(lambda: expected | {"MOVED_FROM ./d", "MOVED_TO ./e"} <= heard())
    assert sorted(both.tree()) == [b"e", b"new", b"seen", b"unseen"]
    assert both.client.log()["turns"] == []


def test_watchers_see_an_undone_move_as_a_move(both):
    both.sh("mkdir d; echo a >d/f; echo g >g")
    before = both.mount().tree()
    both.turn("mv d e; mv g e/h")
    with watching(both, ".", "e") as heard:
        done(both.client.undo())
        eventually(lambda: {"MOVE_SELF e/", "MOVED_TO ./d", "MOVED_FROM ./e", "MOVED_TO ./g"} <= heard())
        both.sh("echo b >d/f")
        eventually(lambda: "MODIFY e/f" in heard())
    both.sh(f"echo a >d/f; cd d; {sys.executable} -c 'import os; assert os.getcwd().endswith(\"/d\")'")
    assert both.tree() == before
