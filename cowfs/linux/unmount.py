"""Taking a FUSE mount away, as root or through fusermount3."""

import contextlib
import errno
import os
import subprocess

from cowfs.errors import CowfsError
from cowfs.linux import libc


def unmount(path: str, lazily: bool) -> bool:
    """Returns False if the mount is in use."""
    try:
        libc.umount(path, libc.MNT_DETACH if lazily else 0)
        return True
    except OSError as error:
        if error.errno == errno.EBUSY:
            return False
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
    """Fails every request that waits on the mount, and leaves the mount in place."""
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
            libc.umount(path, libc.MNT_FORCE)
        finally:
            os.close(keeping_it_busy)
