"""Waits for processes to exit, using pidfds so that nothing has to poll."""

import os
import select
from collections.abc import Callable


class Exits:
    """A set of watched processes. `await_exit` blocks until one exits, and then calls `on_exit`."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self._epoll = select.epoll()
        self._pids: dict[int, int] = {}  # by descriptor

    def watch(self, pid: int) -> bool:
        """Returns False if the process has exited, or pidfds are unavailable. The caller must then poll."""
        if pid not in self._pids.copy().values():
            try:
                fd = os.pidfd_open(pid)
            except (OSError, AttributeError):
                return False
            self._pids[fd] = pid
            self._epoll.register(fd, select.EPOLLIN)
        return True

    def await_exit(self) -> None:
        for fd, _ in self._epoll.poll():
            self._epoll.unregister(fd)
            del self._pids[fd]
            os.close(fd)
        self._on_exit()
