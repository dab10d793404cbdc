"""Unmounts a cowfs mount or aborts its connection, as root or through fusermount3."""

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
    """Unmounts the workspace and its attached roots. Returns False, with nothing done, if one is in use."""
    mount = find_mount(path)
    roots = binds.of_device(mount.device) if mount else []
    enclosing = [top for top in roots if is_within(path, top.path)]
    if not lazily and any(_is_in_use(top) for top in roots if top not in enclosing):
        return False
    if not _unmount_one(path, lazily):
        return False
    # If an attached root contains the workspace, the mount just removed was a copy inside that root. The
    # original lies beneath the root, so unmount the path again.
    for each in [*(top.path for top in roots), *[path] * len(enclosing)]:
        _unmount_one(each, lazily=True)
    return True


def _is_in_use(mount: MountPoint) -> bool:
    """Tests without unmounting: a first MNT_EXPIRE only marks an idle mount, and an access unmarks it."""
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
    with served_user.without_symlinks(path) as safe_path:
        libc.umount(safe_path, flags | _UMOUNT_NOFOLLOW)


def _unmount_one(path: str, lazily: bool) -> bool:
    try:
        _umount(path, libc.MNT_DETACH if lazily else 0)
        return True
    except OSError as error:
        if error.errno == errno.EBUSY:
            return False
        if served_user.user():
            raise  # fusermount3 would follow a symlink that the served user had swapped in.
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
    """Fails every request that waits on the mount or its extra mounts, and leaves them mounted."""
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
