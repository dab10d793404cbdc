"""Workspaces on overlayfs, as in a container, and on other filesystems that promise less than ext4."""

import contextlib
import os
import subprocess

import pytest
from support.rigs import needs_root, shell
from workspaces import Workspace

from cowfs.linux import filesystems, libc
from cowfs.tree.listings import Listings

pytestmark = needs_root
OVERLAY = "mount -t overlay -o lowerdir=lower,upperdir=rw/upper,workdir=rw/work,xino=off overlay top"
FILESYSTEMS = {
    "overlay": f"mkdir rw/upper rw/work; {OVERLAY}",
    "overlay of two filesystems": f"mount -t tmpfs rw rw; mkdir rw/upper rw/work; {OVERLAY}",
    "ramfs": "mount -t ramfs top top; cp -a lower/. top",  # It lists as tmpfs did before Linux 6.6.
    "tmpfs": "mount -t tmpfs top top; cp -a lower/. top",
}
MANY = "mkdir many; cd many; seq -f 'a-name-of-some-length-%g' 1500 | xargs touch"


@contextlib.contextmanager
def workspace_on(root, filesystem, image, accelerated=True):
    """`image` is a script that fills the workspace, in the lower layer where there is one."""
    shell([], f"mkdir -p lower/workspace rw top; (cd lower/workspace; {image})", root)
    shell([], FILESYSTEMS[filesystem], root)
    try:
        with contextlib.closing(Workspace(root / "top", accelerated)) as workspace:
            yield workspace
    finally:
        subprocess.run(["umount", "--lazy", "--quiet", "top", "rw"], cwd=root)


@pytest.mark.parametrize("accelerated", [True, False], ids=["accelerated", "plain"])
@pytest.mark.parametrize("filesystem", ["overlay", "ramfs", "tmpfs"])
def test_a_listing_during_deletes_skips_nothing(root, filesystem, accelerated):
    with workspace_on(root, filesystem, MANY, accelerated) as ws:
        ws.mount()
        seen = []
        for entry in os.scandir(ws / "many"):
            seen.append(entry.name)
            os.unlink(entry.path)
        assert len(seen) == len(set(seen)) == 1500
        (ws / "many/later").touch()
        assert os.listdir(ws / "many") == ["later"]


@pytest.mark.parametrize("filesystem", ["overlay", "overlay of two filesystems"])
def test_history_survives_copying_up_and_mounting_the_layers_again(root, filesystem):
    image = "mkdir -p src/deep; echo 1 >src/deep/a; echo 2 >b; echo 3 >c; ln -s b link"
    with workspace_on(root, filesystem, image) as ws:
        before = ws.tree()
        ws.cowfs("run", "--", "sh", "-ec", "rm -r src link; echo more >>b; chmod 600 c; mv c d")
        # Other directories now come first into the cache, and take the inode numbers that are made up.
        shell([], f"umount --lazy top; {OVERLAY}; mkdir top/other", root)
        with contextlib.closing(Workspace(root / "top")) as again:
            assert again.json("mount")["warnings"] == []
            assert again.json("undo")["outcome"] == "done"
            assert again.tree() == before


def test_a_name_of_a_file_that_is_hard_linked_in_the_image_comes_back(root):
    with workspace_on(root, "overlay", "echo 0 >a; ln a b; ln a c; echo 1 >d; ln d e") as ws:
        ws.mount().turn("rm a b; sed -i s/1/2/ d")
        for action, expected in [("undo", "0 0 0 1 1"), ("redo", "0 2 1"), ("undo", "0 0 0 1 1")]:
            assert ws.client.call(action)["outcome"] == "done"
            assert ws.sh("echo $(cat *)") == ws.sh("echo $(cat *)", ws.under) == expected


def test_a_cookie_means_the_same_to_the_next_daemon(root):
    with workspace_on(root, "overlay", MANY) as ws, contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(ws / "many", os.O_RDONLY))
        entries = list(Listings().entries(fd, 0, 512))
        assert sorted(name for name, _ in entries) == sorted([b".", b"..", *os.listdir(bytes(ws / "many"))])
        for name, _ in entries[2:700]:
            os.unlink(name, dir_fd=fd)
        assert list(Listings().entries(fd, entries[699][1], 512)) == entries[700:]
        assert list(Listings().entries(fd, entries[-1][1], 512)) == []


@pytest.mark.parametrize(("magic", "is_local"), [(0xEF53, True), (0x6A656A63, False), (0x12345678, False)])
def test_only_a_filesystem_known_to_be_local_is_trusted(monkeypatch, magic, is_local):
    monkeypatch.setattr(libc, "filesystem_magic", lambda fd: magic)
    assert filesystems.is_local(0) == filesystems.has_stable_offsets(0) == is_local
