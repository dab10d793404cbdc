"""Workspaces on FUSE filesystems, which hide a deleted file while it is open, and may ignore case."""

import contextlib
import os
import subprocess

import pytest
from support.rigs import needs_root, shell
from workspaces import Workspace, eventually

pytestmark = needs_root
BINDFS = "mkdir real; bindfs real disk"
EXFAT = (
    "truncate -s 16M image; mkfs.exfat image; loop=$(losetup --find --show image); "
    "mount.exfat-fuse $loop disk; losetup --detach $loop"
)


@pytest.fixture(params=["accelerated", "plain"])
def workspace_on(root, request):
    with contextlib.ExitStack() as stack:

        def make(script):
            shell([], f"mkdir disk; {script}", root)
            stack.callback(subprocess.run, ["umount", "--lazy", root / "disk"], check=True)
            workspace = Workspace(root / "disk", request.param == "accelerated")
            return stack.enter_context(contextlib.closing(workspace))

        yield make


def test_trees_are_removed_by_rm_and_by_an_undo(workspace_on):
    ws = workspace_on(BINDFS)
    make = "for d in tree/{1..12}; do mkdir -p $d; echo a | tee $d/{a,b,c}; done"
    ws.sh(make)
    before = ws.mount().tree()
    ws.turn("cat tree/*/*; rm -r tree")
    assert ws.tree() == {}
    ws.cowfs("undo")
    assert ws.tree() == before
    ws.turn(make.replace("tree", "made") + "; echo kept >open")
    with open(ws / "open", "rb", buffering=0) as file:
        ws.cowfs("undo")
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert file.read() == b"kept\n"
        assert os.listdir(ws.path) == ["tree"]


def test_a_directory_is_removed_though_its_file_has_a_hard_link_outside_it(workspace_on):
    ws = workspace_on(BINDFS)
    ws.mount().turn("mkdir d; echo a >d/f; ln d/f kept; rm -r d; echo b >>kept")
    assert ws.sh("ls -A; cat kept") == "kept\na\nb"


def test_a_file_comes_back_under_its_own_spelling(workspace_on):
    ws = workspace_on(EXFAT)
    ws.sh("mkdir Src; echo 1 >Src/Main.c; echo 2 >ReadMe; echo 3 >Moved")
    show = "grep -r . | sort"
    before = ws.sh(show)
    ws.mount().turn("echo more >>README; rm src/MAIN.C readme; rmdir SRC; mv mOVED elsewhere")
    ws.cowfs("undo")
    assert ws.sh(show) == before
    eventually(lambda: ws.sh(show, ws.under) == before)  # A deleted file keeps a hidden name for a moment.
