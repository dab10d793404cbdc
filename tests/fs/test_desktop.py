"""Locks from before the mount, and a desktop's trash."""

import fcntl
import os

import pytest
from workspaces import eventually


def can_lock(ws, flags):
    return ws.sh(f"flock --nonblock {flags} lock echo yes || true") == "yes"


@pytest.mark.parametrize("mode", [fcntl.LOCK_EX, fcntl.LOCK_SH], ids=["exclusive", "shared"])
def test_a_flock_from_before_the_mount_holds_inside_until_it_is_released(both, mode):
    with open(both / "lock", "w") as file:
        fcntl.flock(file, mode)
        both.mount()
        assert (can_lock(both, "-x"), can_lock(both, "-s")) == (False, mode == fcntl.LOCK_SH)
        if both.accelerated:
            both.crash_daemon()
            assert not can_lock(both, "-x")
    eventually(lambda: can_lock(both, "-x"))


def test_a_mirrored_flock_allows_an_unmount_and_survives_a_refused_one(ws):
    with open(ws / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        ws.mount()
        with open(ws / "lock"):
            assert "in use" in ws.cowfs("unmount", status=None).stderr
        assert not can_lock(ws, "-x")
        ws.unmount()


def test_git_ignores_the_trash_and_an_undo_takes_a_file_out_of_it(both):
    both.sh("git init -q; echo /private/ >.git/info/exclude; mkdir private; echo secret >private/key")
    before = both.mount().tree(skip=[".git"])
    trash = f".Trash-{os.getuid()}"
    both.turn(f"mkdir -m 700 {trash}; mkdir {trash}/files; mv private/key {trash}/files")
    assert both.sh("git add --all --dry-run") == ""
    both.cowfs("undo", "1")
    assert both.tree(skip=[".git"]) == before
