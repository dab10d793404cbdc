"""Asks the kernel whether another process has a file open, by taking a lease and releasing it at once."""

import contextlib
import fcntl
import signal


def can_lease(fd: int, kind: int) -> bool:
    """F_RDLCK is refused while the file is open for writing, and F_WRLCK while it is open at all elsewhere.

    Both are refused to all but the file's owner and root.
    """
    try:
        # An open during the lease sends us SIGIO, which would kill. Ask for SIGURG, which is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)
    except OSError:
        return False
    with contextlib.suppress(BlockingIOError):
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return True
