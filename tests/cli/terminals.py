"""A program on a pseudo-terminal of its own."""

import os
import re
import select
import subprocess
import time

# A suite that was started in the background ignores SIGINT, and a shell cannot trap what it inherits so.
_AS_AT_LOGIN = ["env", "--default-signal", "setsid", "--ctty"]


class Terminal:
    def __init__(self, *command, cwd="/", **variables):
        self._master, slave = os.openpty()
        environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "PAGER": "cat", **variables}
        self.process = subprocess.Popen(
            [*_AS_AT_LOGIN, *command], stdin=slave, stdout=slave, stderr=slave, cwd=cwd, env=environment
        )
        os.close(slave)
        self._unread = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        self.process.kill()
        self.process.wait()

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def type(self, keys):
        os.write(self._master, keys.encode())

    def _read(self, deadline):
        assert select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0], self._unread
        try:
            self._unread += os.read(self._master, 1 << 16).decode(errors="replace")
        except OSError:  # EIO: every process has closed the terminal.
            return False
        return True

    def expect(self, pattern):
        """Returns all that was printed up to the end of `pattern`."""
        deadline = time.monotonic() + 30
        while not (match := re.search(pattern, self._unread)):
            assert self._read(deadline), self._unread
        seen, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return seen

    def rest(self):
        deadline = time.monotonic() + 30
        while self._read(deadline):
            pass
        return self._unread
