"""Taking a FUSE mount away, as root or through fusermount3."""

import contextlib
import errno
import os
import subprocess

from cowfs.errors import CowfsError
from cowfs.linux import binds, libc, served_user
from cowfs.linux.mounts import MountPoint
from cowfs.linux.open_files import holders
from cowfs.locate import find_mount, is_within

_MNT_EXPIRE = 4
_UMOUNT_NOFOLLOW = 8


def unmount(path: str, lazily: bool) -> bool:
    """Takes its further roots along. Returns False, having done nothing, if any of them is in use."""
    mount = find_mount(path)
    further = binds.of_device(mount.device) if mount else []
    around = [top for top in further if is_within(path, top.path)]
    if not lazily and any(_is_in_use(top) for top in further if top not in around):
        return False
    if not _unmount_one(path, lazily):
        return False
    # Where a root holds the workspace, the mount that just went was a copy, and the first lies beneath.
    for each in [*(top.path for top in further), *[path] * len(around)]:
        _unmount_one(each, lazily=True)
    return True


def _is_in_use(mount: MountPoint) -> bool:
    """umount2(2): a first MNT_EXPIRE only marks an unused mount, and any access takes the mark off."""
    try:
        libc.umount(mount.path, _MNT_EXPIRE)
    except PermissionError:
        return holders.any_uses(mount.path, mount.device_number)
    except OSError as error:
        if error.errno != errno.EAGAIN:
            return error.errno == errno.EBUSY
        os.close(os.open(mount.path, os.O_PATH))
    return False


def _umount(path: str, flags: int) -> None:
    with served_user.without_symlinks(path) as exactly:
        libc.umount(exactly, flags | _UMOUNT_NOFOLLOW)


def _unmount_one(path: str, lazily: bool) -> bool:
    try:
        _umount(path, libc.MNT_DETACH if lazily else 0)
        return True
    except OSError as error:
        if error.errno == errno.EBUSY:
            return False
        if served_user.user():
            raise  # fusermount3 would take the path as it now is.
    try:
        command = ["fusermount3", "-uz" if lazily else "-u", "--", path]
        done = subprocess.run(command, capture_output=True, cwd="/", env={**os.environ, "LC_ALL": "C"})
        cause = os.fsdecode(done.stderr).strip()
        if done.returncode == 0 or "busy" in cause.rpartition(":")[2]:
            return done.returncode == 0
    except OSError as error:
        cause = f"fusermount3: {error.strerror}"
    raise CowfsError(
        "mount_failed", f"cannot unmount {path}: {cause}", "run it as the user who mounted it, or as root"
    )


def abort_connection(path: str, device: int) -> None:
    """Fails every request that waits on the mount or its further roots, and leaves them in place."""
    for top in binds.of_device(device):
        if top.device_number != device:
            _abort_one(top.path, top.device_number)
    _abort_one(path, device)


def _abort_one(path: str, device: int) -> None:
    with contextlib.suppress(OSError):
        with open(
            f"/sys/fs/fuse/connections/{os.major(device) << 20 | os.minor(device)}/abort", "r+"
        ) as control:
            control.write("1")
        return
    with contextlib.suppress(OSError):
        # A forced unmount aborts first. This descriptor then makes the unmount itself fail.
        keeping_it_busy = os.open(path, os.O_PATH)
        try:
            _umount(path, libc.MNT_FORCE)
        finally:
            os.close(keeping_it_busy)
