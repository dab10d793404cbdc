"""Deleted and replaced files wait in the store as the inodes that they were, until they are chunked."""

import mmap
import os
import random
from pathlib import Path

import pytest
from support.disks import holds
from support.scenes import done, paths
from workspaces import eventually

from cowfs.store.records import BLOCK


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def store_of(ws):
    return Path(ws.client.status()["store"])


def held(ws):
    return {path.stat().st_ino for path in (store_of(ws) / "held").iterdir()}


def without_a_daemon(ws, script):
    """Runs a turn, and kills the daemon so that nothing is chunked behind the test's back."""
    store = store_of(ws.mount())
    ws.turn(script)
    ws.kill_daemon()
    return store


@pytest.mark.parametrize("script", ["rm f", "echo new >t; mv t f"])
def test_the_inode_is_held_and_an_undo_moves_it_back(ws, script):
    (ws / "f").write_bytes(noise(300_000))
    os.setxattr(ws / "f", "user.k", b"v")
    inode, before = (ws / "f").stat().st_ino, ws.tree(times=True)
    store = without_a_daemon(ws, script)
    assert [path.stat().st_ino for path in (store / "held").iterdir()] == [inode]
    done(ws.client.undo(keep_times=True))
    assert (ws.tree(times=True), (ws / "f").stat().st_ino) == (before, inode)
    ws.sh("echo edited with nothing mounted >f")
    assert ws.client.cat(1, "f") == noise(300_000)


def test_held_files_end_in_the_database_by_themselves(ws):
    ws.sh("for n in $(seq 300); do seq $n >$n; done; head -c 5M /dev/urandom >big; truncate -s 1T sparse")
    ws.sh("echo end >>sparse")
    big = (ws / "big").read_bytes()
    ws.mount().turn("rm *")
    eventually(lambda: not os.listdir(store_of(ws) / "held"), 60)
    assert holds(store_of(ws), big[-1000:-968]) == ["data.mdb"]
    done(ws.client.undo())
    assert ((ws / "big").read_bytes(), ws.sh("tail -c 4 sparse; wc -l <300")) == (big, "end\n300")


def test_files_that_were_moved_back_can_be_changed_and_still_be_had(ws):
    for number in range(140):
        (ws / f"f{number}").write_bytes(noise(100, number))
    (ws / "large").write_bytes(noise(5 * BLOCK))
    before = ws.tree()
    ws.mount().turn("rm *")
    done(ws.client.undo())
    ws.turn("for f in f*; do echo x >$f; done; echo x | dd of=large conv=notrunc; mv large moved")
    assert ws.client.cat(1, "large") == noise(5 * BLOCK)
    done(ws.client.restore(1))
    assert ws.tree() == before
    assert ws.client.check()["problems"] == []


def test_a_deleted_file_that_is_open_has_no_links_and_writing_it_spares_the_pre_image(both):
    (both / "f").write_bytes(b"first")
    with both.mount().client.turn(), open(both / "f", "r+b", buffering=0) as file:
        os.unlink(both / "f")
        assert os.fstat(file.fileno()).st_nlink == 0
        file.write(b"later")
        assert (os.pread(file.fileno(), 9, 0), os.fstat(file.fileno()).st_nlink) == (b"later", 0)
    done(both.client.undo())
    assert (both / "f").read_bytes() == b"first"


@pytest.mark.parametrize("how", ["descriptor", "mapping", "link"])
def test_a_file_that_can_still_be_written_underneath_is_copied_at_once(ws, how):
    (ws / "f").write_bytes(b"first")
    with open(ws / "f", "r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapping:
        if how == "link":
            os.link(ws / "f", ws.out / "f")
            mapping.close()
        if how != "descriptor":
            file.close()
        ws.mount().turn("rm f")
        assert held(ws) == set()
        if how == "link":
            (ws.out / "f").write_bytes(b"later")
        else:
            (file if how == "descriptor" else mapping).write(b"later")
    assert ws.client.cat(1, "f") == b"first"


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(b"other")])
def test_a_held_file_that_was_harmed_is_named_and_never_restored(ws, harm):
    ws.sh("echo -n first >f; touch -d yesterday f")
    harm(*(without_a_daemon(ws, "rm f") / "held").iterdir())
    assert paths(ws.client.undo()["failures"]) == ["f"]
    assert os.listdir(ws.path) == []
    assert paths(ws.client.check()["problems"]) == ["f"]


def test_held_files_count_against_the_quota(ws):
    for number in range(6):
        (ws / f"f{number}").write_bytes(noise(4 << 20, number))
    ws.mount("--max-store-size", "16M")
    for number in range(6):
        ws.turn(f"rm f{number}")
    assert ws.client.status()["store_size"] >= 24 << 20
    eventually(lambda: ws.client.status()["quota"] == "exceeded", 60)
    done(ws.client.undo())
    assert (ws / "f5").read_bytes() == noise(4 << 20, 5)


def test_a_purge_reaches_held_files(ws):
    secret = noise(400_000)
    with ws.mount().client.turn():
        (ws / "secret").write_bytes(secret)
    done(ws.client.undo())
    assert holds(store_of(ws), secret[100:132])
    assert ws.client.purge(all=True)["purged"] == 1
    assert holds(store_of(ws), secret[100:132]) == []


def test_overwriting_from_end_to_end_is_undone_and_a_small_write_saves_little(ws):
    (ws / "f").write_bytes(noise(100 * BLOCK))
    ws.mount().turn("dd if=/dev/zero of=f bs=4k count=1 seek=800 conv=notrunc")
    assert ws.client.check()["chunks"] == 1
    ws.turn("dd if=/dev/zero of=f bs=4k count=1500 conv=notrunc")
    done(ws.client.restore(1))
    assert (ws / "f").read_bytes() == noise(100 * BLOCK)
