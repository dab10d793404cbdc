"""A thread that holds a directory lease is still bound by everything that binds other threads."""

import errno
import fcntl
import itertools
import re
import subprocess

import pytest
from support.disks import fill, holds
from support.rigs import ALICE, STAFF, as_user, needs_root

from cowfs import units
from cowfs.units.databases import FILE_DATABASES

_numbers = itertools.count()


def take_a_lease(directory, declined):
    """Also shows that C then serves this thread."""
    scratch = directory / f"scratch{next(_numbers)}"
    scratch.touch()
    declined()
    scratch.unlink()
    assert not declined()


def refusal(change, *arguments):
    with pytest.raises(OSError) as raised:
        change(*arguments)
    return raised.value.errno


def test_protected_paths(ws, declined):
    ws.sh("mkdir -p free keep/deep real; echo 1 >keep/deep/f; echo 2 >real/f; ln -s ../real keep/link")
    before = ws.mount("--protect", "/keep", "--protect", "/later/x/key").tree()
    with ws.client.turn():
        take_a_lease(ws / "free", declined)
        for path in ("keep/deep/f", "keep/link/f", "real/f"):
            assert refusal((ws / path).unlink) == errno.EPERM
        assert refusal((ws / "keep/deep/new").touch) == errno.EPERM
        (ws / "free/x").mkdir()
        take_a_lease(ws / "free/x", declined)
        (ws / "free/mine").write_text("mine")
        assert refusal((ws / "free/mine").rename, ws / "keep/deep/f") == errno.EPERM
        (ws / "free").rename(ws / "later")
        (ws / "other").mkdir()
        assert refusal((ws / "later/x/key").touch) == errno.EPERM
    ws.client.undo()
    assert ws.tree() == before


@pytest.mark.parametrize(
    "flags", [("--exclude", ".env"), ("--secret-contents", "skip"), ("--max-file-size", "5")]
)
def test_contents_that_must_stay_out_of_the_store(ws, declined, flags):
    ws.sh("echo hunter2-hunter2 >.env")
    ws.mount(*flags)
    with ws.client.turn():
        (ws / "first").touch()
        (ws / ".env").unlink()
        assert holds(ws.root / "state", b"hunter2-hunter2") == []
    assert ws.client.log()["turns"][0]["coverage"] != "full"


def test_locks_and_writers_underneath(ws, declined):
    ws.sh("for f in db db-wal written; do echo $f >$f; done")
    before = ws.mount().tree()
    with ws.client.turn(), open(ws.under / "db", "r+") as locked, open(ws.under / "written", "r+") as writer:
        fcntl.lockf(locked, fcntl.LOCK_EX)
        take_a_lease(ws.path, declined)
        assert refusal((ws / "db").unlink) == refusal((ws / "db-wal").unlink) == errno.EBUSY
        assert refusal((ws / "db-journal").touch) == errno.EBUSY
        (ws / "written").unlink()
        writer.write("after its deletion")
    assert ws.client.undo()["outcome"] == "done"
    assert ws.tree() == before


@pytest.mark.parametrize("size", [0, 1, 512, 4096, 8192])
def test_c_is_told_of_every_file_that_has_a_lock_file(size):
    special = re.compile(b"|".join(units.NAMES_WITH_A_LOCK_FILE), re.DOTALL)
    endings = b"a a\n-wal a-journal a-shm data.mdb a.mdb a-lock a.wal a.wal.checkpoint a.wal.recovery a.rdb"
    for name in [*endings.split(b" "), b"CURRENT", b"LOCK", b"000003.log", b"MANIFEST-1", b"LOG.old"]:
        if any(kind.may_belong(name, size) and kind.lock_file(name) for kind in FILE_DATABASES):
            assert special.fullmatch(name) or (size and size % units.SIZE_WITH_A_LOCK_FILE == 0), name


def test_a_boundary_ends_the_lease(ws, declined):
    ws.mount()
    for name in ("first", "second"):
        with ws.client.turn():
            (ws / name).touch()
            take_a_lease(ws.path, declined)
    (ws / "unmarked").touch()
    ws.client.undo(2)
    assert sorted(ws.tree()) == [b"first", b"unmarked"]


def test_another_program_ends_the_lease_in_an_unmarked_turn(ws, declined):
    ws.mount()
    take_a_lease(ws.path, declined)
    subprocess.run(["mkdir", ws / "theirs"], check=True)
    declined()
    (ws / "ours").touch()
    assert declined() == {"make": 1}  # The handler notes which program is writing now.


@needs_root
def test_owners_and_modes_under_a_root_daemon(ws, declined):
    ws.sh(f"chmod 777 .; mkdir group acl; chgrp {STAFF} group; chmod 2777 group acl; setfacl -dm o::rwx acl")
    ws.mount("--allow-other")
    script = "umask 027; for d in . group acl; do : >$d/f; done; mkdir d group/d acl/d acl/e"
    with ws.client.turn():
        subprocess.run([*as_user(ALICE), "sh", "-ec", script], cwd=ws.path, check=True)
    assert declined() == {"make": 2}
    assert ws.sh("stat -c '%u %g %a' f d group/f group/d acl/f acl/d", cwd=ws.under).splitlines() == [
        f"{ALICE} {ALICE} 640",
        f"{ALICE} {ALICE} 750",
        f"{ALICE} {STAFF} 640",
        f"{ALICE} {STAFF} 2750",
        f"{ALICE} 0 666",
        f"{ALICE} 0 2777",
    ]


@needs_root
def test_a_full_store_refuses_a_leased_deletion(root, disks, ws, declined):
    disks.mount(root / "state", "tmpfs", 64)
    (ws / "d").mkdir()
    names = [f"d/{number:0100}" for number in range(100)]
    for name in names:
        (ws / name).touch()
    before = ws.mount().tree()
    with ws.client.turn():
        take_a_lease(ws.path, declined)
        filler = fill(root / "state")
        assert refusal(lambda: [(ws / name).unlink() for name in names]) == errno.ENOSPC
        filler.unlink()
    assert ws.client.undo()["outcome"] == "done"
    assert ws.tree() == before
