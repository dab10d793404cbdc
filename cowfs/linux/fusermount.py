"""Makes a FUSE mount through fusermount3, as libfuse does for a user other than root."""

import errno
import os
import socket
import subprocess
from collections.abc import Iterable


def mount(path: str, options: Iterable[str]) -> int:
    """Returns the /dev/fuse descriptor, which fusermount3 sends over the socket named in `_FUSE_COMMFD`."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            done = subprocess.run(
                ["fusermount3", "-o", ",".join(options), "--", path],
                env={**os.environ, "_FUSE_COMMFD": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
            )
        if done.returncode:
            raise OSError(errno.EPERM, os.fsdecode(done.stderr).strip())
        [connection] = socket.recv_fds(ours, 1, 1)[1]
    os.set_inheritable(connection, False)
    return connection
