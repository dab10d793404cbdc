"""Makes a `flock` that was taken before the mount hold inside it too.

The kernel keeps a FUSE mount's locks apart from those on the real files. So the daemon takes the same lock
through the mount, and holds it until the real file is free.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from cowfs.capture.recorder import Recorder
from cowfs.linux import libc, served_user
from cowfs.linux.threads import inside_the_mount

_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


def is_flocked(fd: int) -> bool:
    return b" FLOCK " in Path(f"/proc/self/fdinfo/{fd}").read_bytes()


class FlockMirrors:
    """Holds a lock inside the mount for each real file that another process has flocked.

    The descriptors are in the process's main descriptor table, so that their locks survive a handover.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._changing = threading.Lock()
        self._held: dict[int, int] = {}  # from the real file's descriptor to the one inside the mount

    def mirror(self, paths: Iterable[str]) -> None:
        """Mirrors the lock on each path, which is absolute or relative to the workspace.

        The mount must already be served.
        """
        for path in paths:
            with contextlib.suppress(OSError), inside_the_mount():
                with served_user.without_symlinks(
                    os.path.normpath(os.path.join(self._recorder.path, path))
                ) as exactly:
                    fd = os.open(exactly, _FLAGS | os.O_NOFOLLOW)
                # The first close sends FLUSH, and our ENOSYS stops the kernel from sending more. Provoke it
                # now: an exiting daemon would otherwise wait for its own answer when it closes this file.
                os.close(os.dup(fd))
                self.adopt(fd)

    def adopt(self, inside: int) -> None:
        """Takes over a descriptor in the mount, which an earlier daemon may have locked already."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            undo.callback(os.close, inside)
            undo.callback(os.close, real := self._open_real(inside))
            fcntl.flock(inside, _mode_of_holder(real) | fcntl.LOCK_NB)
            with self._changing:
                self._held[real] = inside
            threading.Thread(target=self._release_with, args=(real,), daemon=True).start()
            undo.pop_all()

    def _open_real(self, inside: int) -> int:
        recorder, (device, inode) = self._recorder, libc.device_and_inode_of(inside)
        with recorder.lock:
            node = recorder.tree.nodes.get(inode) if recorder.kernel.serves(device) else None
            if node is None:
                raise FileNotFoundError
            return os.open(f"/proc/self/fd/{recorder.tree.fd(node)}", _FLAGS)

    def _release_with(self, real: int) -> None:
        """Waits until the real file is unlocked, then releases the lock inside the mount."""
        with contextlib.suppress(OSError):
            fcntl.flock(real, fcntl.LOCK_EX)
            fcntl.flock(real, fcntl.LOCK_UN)
        with self._changing:
            if (inside := self._held.pop(real, None)) is not None:
                _unlock_and_close(inside)
            os.close(real)

    def release_all(self) -> list[str]:
        """Closes the descriptors, which would keep an unmount from succeeding. Returns their paths."""
        with self._changing:
            paths = [os.readlink(f"/proc/self/fd/{inside}") for inside in self._held.values()]
            while self._held:
                _unlock_and_close(self._held.popitem()[1])
        return paths


def _mode_of_holder(real: int) -> int:
    """Whether the lock that someone holds on the real file is LOCK_EX or LOCK_SH."""
    try:
        fcntl.flock(real, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return fcntl.LOCK_EX
    fcntl.flock(real, fcntl.LOCK_UN)
    return fcntl.LOCK_SH


def _unlock_and_close(inside: int) -> None:
    """Unlocks first, as a child process that is starting may have a copy of the descriptor."""
    with contextlib.suppress(OSError):
        fcntl.flock(inside, fcntl.LOCK_UN)
    os.closerange(inside, inside + 1)  # Unlike `close`, it does not fail on a mount that has gone.
