"""A snapshot or a copied disk image has its original's inode numbers and birth times, but not its history."""

import os
import subprocess
from pathlib import Path

import pytest
from workspaces import COWFS


def sh(script, status=0):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=100)
    assert done.returncode == status, (script, done.stdout, done.stderr)
    return done.stdout.strip() if status == 0 else done.stderr


@pytest.fixture
def here(root, monkeypatch):
    monkeypatch.chdir(root)
    yield root
    for point in ("a/w", "a/main/w", "a", "b", "c"):
        subprocess.run([COWFS, "unmount", root / point], capture_output=True)
        subprocess.run(["umount", "--lazy", root / point], capture_output=True)


def turn(directory, label):
    sh(f"cd {directory}; cowfs run --label {label} -- sh -c 'echo {label} >f'")


def labels(directory):
    return [word for word in sh(f"cowfs -C {directory} log").split() if word.startswith("in-")]


def btrfs():
    sh("truncate -s 150M a.img; mkfs.btrfs -q a.img; mkdir a b; mount -o loop a.img a")
    sh("btrfs -q subvolume create a/main; mkdir a/main/w; echo first >a/main/w/f")
    turn("a/main/w", "in-main")
    sh("btrfs -q subvolume snapshot a/main a/fork")


def images():
    sh("truncate -s 32M a.img; mkfs.ext4 -q a.img; mkdir a b c; mount -o loop a.img a; mkdir a/w")
    turn("a/w", "in-a")
    sh("umount a; cp a.img b.img")


def test_a_snapshot_has_its_own_history_wherever_the_two_are_moved_or_mounted(here):
    btrfs()
    turn("a/fork/w", "in-fork")
    assert (labels("a/main/w"), labels("a/fork/w")) == (["in-main"], ["in-fork"])
    sh("mv a/main a/t; mv a/fork a/main; mv a/t a/fork; umount a")
    # As after a reboot: another filesystem takes the device numbers first.
    sh("mkdir c; mount -t tmpfs other c; mount -o loop a.img b")
    assert (labels("b/main/w"), labels("b/fork/w")) == (["in-fork"], ["in-main"])
    sh("cowfs forget b/main/w </dev/null; cowfs -C b/fork/w undo")
    assert sh("cat b/fork/w/f b/main/w/f").split() == ["first", "in-fork"]


def test_a_snapshot_with_no_history_cannot_undo_forget_or_name_its_originals(here):
    btrfs()
    (store,) = (here / "state/stores").iterdir()
    assert "no history" in sh("cowfs -C a/fork/w undo", 1)
    assert "not a workspace with a history" in sh("cowfs forget a/fork/w </dev/null", 1)
    assert "another directory" in sh(f"cowfs -C a/fork/w --store {store} undo", 1)
    assert labels("a/main/w") == ["in-main"]


def test_a_store_from_before_volumes_were_noted_stays_with_the_original(here):
    btrfs()
    os.unlink(*Path("state/stores").glob("*/volume"))
    turn("a/fork/w", "in-fork")
    assert (labels("a/main/w"), labels("a/fork/w")) == (["in-main"], ["in-fork"])


def test_a_store_that_is_rolled_back_with_its_workspace_is_still_found(here, monkeypatch):
    monkeypatch.setenv("COWFS_HOME", str(here / "a/main/state"))
    btrfs()
    sh("mv a/main a/broken; mv a/fork a/main")
    assert labels("a/main/w") == ["in-main"]


@pytest.mark.parametrize(
    "original", ["true", "mount -o loop a.img a", "mount -o loop a.img a; cowfs mount a/w"]
)
def test_a_copied_image_has_its_own_history(here, original):
    images()
    sh(f"mount -o loop b.img b; {original}")
    turn("b/w", "in-b")
    sh("mountpoint -q a || mount -o loop a.img a; umount b; mount -o loop b.img c")
    assert (labels("a/w"), labels("c/w")) == (["in-a"], ["in-b"])


def test_an_image_that_is_moved_and_mounted_elsewhere_keeps_its_history(here):
    images()
    sh("mv a.img c.img; mount -o loop b.img b; mount -o loop c.img c")
    assert labels("c/w") == ["in-a"]
