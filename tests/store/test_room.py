"""Deleting a file takes no disk, and neither does writing to it afterwards through a descriptor."""

import os
import random
import subprocess
from pathlib import Path

import pytest
from support.disks import Disks, holds
from support.scenes import done
from workspaces import Workspace, eventually

from cowfs.store.records import BLOCK

MIB = 1 << 20


def noise(size):
    return random.Random(size).randbytes(size)


def held(ws):
    return sorted((Path(ws.client.status()["store"]) / "held").iterdir())


@pytest.fixture
def small(root, monkeypatch):
    """A workspace and its store on one disk of 64 MiB."""
    disks = Disks(root)
    disks.mount(root / "disk", "ext4", 64)
    monkeypatch.setenv("COWFS_HOME", str(root / "disk/state"))
    ws = Workspace(root / "disk")
    yield ws
    ws.close()
    subprocess.run(["umount", "--lazy", root / "disk"], check=True)


def free(ws):
    disk = os.statvfs(ws.under)
    return disk.f_bavail * disk.f_frsize


@pytest.mark.parametrize("quota", ["1G", "4M"])
def test_a_large_deleted_file_is_not_copied_on_a_small_disk(small, quota):
    (small / "image").write_bytes(noise(18 * MIB))
    small.sh("echo text >note")
    inode = (small / "image").stat().st_ino
    before = free(small.mount("--max-store-size", quota))
    small.turn("rm image note")
    eventually(lambda: len(held(small)) == 1, 60)
    assert small.client.check()["ok"]
    small.unmount()
    assert [path.stat().st_ino for path in held(small)] == [inode]
    done(small.client.undo())
    assert free(small) > before - MIB
    assert (small / "image").read_bytes() == noise(18 * MIB)


def test_a_large_deleted_file_stays_as_it_is_until_gc_compresses_it(ws):
    (ws / "log").write_bytes(b"line\n" * 4 * MIB)
    ws.mount().turn("rm log")
    ws.unmount()
    assert len(held(ws)) == 1
    assert ws.client.gc()["store_size"] < 8 * MIB
    assert ws.client.cat(1, "log") == b"line\n" * 4 * MIB


def test_a_deleted_log_takes_writes_with_no_room_for_a_copy_and_comes_back_without_them(small):
    original = noise(30 * MIB + 10)
    (small / "log").write_bytes(original)
    with small.mount().client.turn(), open(small / "log", "r+b", buffering=0) as log:
        os.unlink(small / "log")
        assert free(small) < len(original)
        os.pwrite(log.fileno(), b"appended" * MIB, len(original))
        os.pwrite(log.fileno(), b"patched", BLOCK - 3)
        small.crash_daemon()
        os.pwrite(log.fileno(), b"tail", len(original) - 2)
        assert os.pread(log.fileno(), 7, BLOCK - 3) == b"patched"
        assert small.client.cat(1, "log") == original
        assert small.client.check()["ok"]
    eventually(lambda: small.client.check()["ok"] and len(held(small)) == 1)
    assert held(small)[0].stat().st_size == len(original)
    done(small.client.undo())
    assert (small / "log").read_bytes() == original


def test_an_undo_leaves_a_deleted_log_to_its_writer(ws):
    original = noise(9 * MIB + 10)
    (ws / "log").write_bytes(original)
    with open(ws.mount() / "log", "a+b", buffering=0) as log:
        with ws.client.turn():
            os.unlink(ws / "log")
            log.write(b"first")
        done(ws.client.undo())
        log.write(b"second")
        assert os.pread(log.fileno(), 20, len(original)) == b"firstsecond"
        assert (ws / "log").read_bytes() == original
        store = ws.client.gc() and ws.client.status()["store"]
        assert (held(ws), holds(store, b"firstsecond")) == ([], [])
    assert ws.client.cat(1, "log") == original


@pytest.mark.parametrize("length", [0, 20 * MIB - 3 * BLOCK - 1])
def test_truncating_a_deleted_file_spares_its_pre_image(ws, length):
    (ws / "f").write_bytes(noise(20 * MIB))
    with ws.mount().client.turn(), open(ws / "f", "r+b", buffering=0) as file:
        os.unlink(ws / "f")
        file.truncate(length)
        assert ws.client.cat(1, "f") == noise(20 * MIB)
    done(ws.client.undo())
    assert (ws / "f").read_bytes() == noise(20 * MIB)
