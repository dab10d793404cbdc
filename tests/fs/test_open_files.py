"""A descriptor keeps leading to the file that was opened, or fails. It never leads to another."""

import contextlib
import errno
import os
import subprocess

import pytest
from daemon.test_bounds import LIMIT, mount_with_few_descriptors
from fs.test_layers import workspace_on
from support.rigs import frozen, needs_root, shell
from workspaces import Workspace, eventually

pytestmark = needs_root
MODES = pytest.mark.parametrize("accelerated", [True, False], ids=["accelerated", "plain"])


def uncached(fd):
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    return os.pread(fd, 99, 0)


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:

        def open_file(path, flags=os.O_RDWR):
            stack.callback(os.closerange, fd := os.open(path, flags), fd + 1)  # A stale one fails `close`.
            return fd

        yield open_file


@pytest.fixture(params=["accelerated", "plain", "handed over"])
def on_ext4(root, request):
    """A disk of its own, where a freed inode number goes to the very next file."""
    shell([], "truncate -s 32M image; mkfs.ext4 -q image; mkdir disk; mount -o loop image disk", root)
    try:
        with contextlib.closing(Workspace(root / "disk", request.param != "plain")) as ws:
            ws.maybe_hand_over = ws.crash_daemon if request.param == "handed over" else lambda: None
            yield ws
    finally:
        subprocess.run(["umount", "--lazy", root / "disk"], check=True)


def test_a_file_that_is_replaced_underneath_stays_open(on_ext4, opened):
    ws = on_ext4
    ws.sh("echo removed >a; echo replaced >b")
    ws.mount()
    a, b = opened(ws / "a"), opened(ws / "b")
    ws.maybe_hand_over()
    ws.sh("rm a; echo second a >a; echo second b >t; mv t b", ws.under)
    eventually(lambda: ws.sh("cat a b") == "second a\nsecond b")
    ws.maybe_hand_over()
    os.pwrite(a, b"RE", 0)
    assert (uncached(a), uncached(b)) == (b"REmoved\n", b"replaced\n")
    assert ws.sh("cat a b", ws.under) == "second a\nsecond b"


def test_with_no_descriptor_to_spare_a_reused_number_gives_an_error(on_ext4, opened):
    ws = on_ext4
    ws.sh(f"mkdir many; (cd many; seq {LIMIT} | xargs touch); mkdir d; echo old >d/a; echo old >d/edited")
    mount_with_few_descriptors(ws)
    ws.sh("ls -l many")
    fd, edited, number = opened(ws / "d/a"), opened(ws / "d/edited"), (ws / "d/a").stat().st_ino
    with frozen(ws.client.status()["pid"]):
        # Not in a child process, whose exec would close descriptors on the mount and wait for the daemon.
        (ws.under / "d/a").unlink()
        (ws.under / "d/a").write_text("new\n")
        (ws.under / "d/edited").write_text("old\nmore\n")
    assert (ws.under / "d/a").stat().st_ino == number
    ws.maybe_hand_over()
    with pytest.raises(OSError) as refusal:
        os.pwrite(fd, b"xx", 0)
    assert refusal.value.errno in (errno.ESTALE, errno.EIO)
    eventually(lambda: ws.sh("cat d/a || true") == "new")
    os.pwrite(edited, b"O", 0)
    assert ws.sh("cat d/a d/edited", ws.under) == "new\nOld\nmore"


def test_a_file_that_is_removed_underneath_is_freed_once_it_is_closed(on_ext4):
    ws = on_ext4
    ws.sh("head -c 8M /dev/zero >big; sync big")
    ws.mount().sh("ls -l")
    free = os.statvfs(ws.under).f_bfree
    ws.maybe_hand_over()
    ws.sh("stat big; rm $UNDER/big")
    eventually(lambda: os.statvfs(ws.under).f_bfree > free)


@MODES
def test_each_name_of_a_hard_link_in_a_lower_layer_takes_its_own_writes(root, accelerated, opened):
    with workspace_on(root, "overlay", "echo 0 >a; ln a b; ln a c", accelerated) as ws:
        ws.sh("echo 5 >upper; ln upper same")
        ws.mount().sh("cat a b c upper same")
        held = opened(ws / "c")
        if accelerated:
            ws.crash_daemon()
        with ws.client.turn():
            ws.sh("echo 1 >>b; echo 2 >>a; echo 6 >>same")
            os.pwrite(held, b"3", 0)
        listing = "for f in a b c upper; do echo $(cat $f); done"
        assert ws.sh(listing) == ws.sh(listing, ws.under) == "0 2\n0 1\n3\n5 6"
        assert ws.client.undo()["outcome"] == "done"
        assert ws.sh(listing) == ws.sh(listing, ws.under) == "0\n0\n0\n5"
        assert uncached(held) == b"0\n"


@pytest.mark.parametrize("few_descriptors", [False, True])
def test_open_files_survive_an_undo_that_removes_them(both, opened, few_descriptors):
    mount_with_few_descriptors(both) if few_descriptors else both.mount()
    both.turn(f"mkdir d; for i in {{0..{LIMIT}}}; do echo $i >d/$i; done")
    fds = {number: opened(both / f"d/{number}") for number in range(0, LIMIT, 50)}
    both.cowfs("undo")
    if both.accelerated:
        both.crash_daemon()
    assert os.listdir(both.path) == []
    assert {number: int(uncached(fd)) for number, fd in fds.items()} == {number: number for number in fds}
