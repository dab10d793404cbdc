"""Programs that fail at the first call that fails, or does anything twice: `python programs.py NAME STOP`.

Each works in the current directory until the file STOP exists, and then checks all that it did.
"""

import fcntl
import itertools
import mmap
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

from cowfs.linux import libc


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, (command, done.returncode, done.stderr)
    return done.stdout.strip()


def git(rounds):
    run("git", "init", "-q", "-b", "main")
    run("git", "commit", "-q", "--allow-empty", "-m", "start")
    for number in rounds:
        run("git", "checkout", "-q", "-b", "work")
        Path(f"d{number % 5}").mkdir(exist_ok=True)
        Path(f"d{number % 5}/f{number % 17}").write_text(f"{number}\n" * number)
        run("git", "add", "-A")
        run("git", "commit", "-q", "-m", str(number))
        run("git", "checkout", "-q", "main")
        run("git", "merge", "-q", "--ff-only", "work")
        run("git", "branch", "-q", "-d", "work")
        if number % 10 == 0:
            run("git", "gc", "-q")
    assert run("git", "log", "--reverse", "--format=%s").split()[1:] == [str(n + 1) for n in range(number)]
    assert run("git", "status", "--porcelain") == ""
    run("git", "fsck", "--no-progress", "--no-dangling")


def compiler(rounds):
    Path("main.c").write_text('#include <stdio.h>\nint part(void);\nint main() { printf("%d", part()); }\n')
    Path("Makefile").write_text("main: main.o part.o\n")
    for number in rounds:
        Path("part.c").write_text(f"int part(void) {{ return {number}; }}\n")
        run("make", "-s", "-W", "part.c")
        assert run("./main") == str(number)


def sqlite(rounds):
    databases = {mode: sqlite3.connect(f"{mode}.db", isolation_level=None) for mode in ("wal", "delete")}
    for mode, database in databases.items():
        database.executescript(
            f"pragma journal_mode={mode}; pragma wal_autocheckpoint=20; create table t(n, x)"
        )
    for number in rounds:
        for database in databases.values():
            database.execute("insert into t values (?, randomblob(500))", (number,))
    for mode, database in databases.items():
        database.close()
        again = sqlite3.connect(f"{mode}.db")
        assert again.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert [n for (n,) in again.execute("select n from t")] == list(range(1, number + 1))


def calls(rounds):
    """Every call that must not happen twice, with a deleted file, a mapping and a lock held throughout."""
    Path("one").write_text("0")
    Path("other").write_text("1")
    log, deleted, mapped = (os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND) for name in ("log", "x", "m"))
    os.unlink("x")
    os.ftruncate(mapped, mmap.PAGESIZE)
    fcntl.flock(mapped, fcntl.LOCK_EX)
    view, here = mmap.mmap(mapped, 0), os.open(".", os.O_RDONLY)
    for number in rounds:
        for fd in (log, deleted):
            os.write(fd, b"%d\n" % number)
        view[:8] = number.to_bytes(8)
        os.mkdir("made")
        os.close(os.open("made/file", os.O_CREAT | os.O_EXCL))
        os.link("made/file", "made/link")
        os.symlink("file", "made/symlink")
        os.rename("made", "moved")
        libc.renameat2(here, b"one", here, b"other", libc.RENAME_EXCHANGE)
        assert Path("one").read_text() == str(number % 2)
        for name in ("file", "link", "symlink"):
            os.unlink(f"moved/{name}")
        os.rmdir("moved")
    expected = b"".join(b"%d\n" % (each + 1) for each in range(number))
    for fd in (log, deleted):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(fd, len(expected) + 1, 0) == expected
    view.close()
    os.posix_fadvise(mapped, 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(mapped, 8, 0) == number.to_bytes(8)
    assert subprocess.run(["flock", "--nonblock", "m", "true"]).returncode == 1


PROGRAMS = {program.__name__: program for program in (git, compiler, sqlite, calls)}

if __name__ == "__main__":
    name, stop = sys.argv[1:]
    os.mkdir(name)
    os.chdir(name)
    PROGRAMS[name](itertools.takewhile(lambda n: n == 1 or not os.path.exists(stop), itertools.count(1)))
