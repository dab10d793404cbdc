"""The daemon's log. It is small, private, and never a reason to fail: the disk may be full."""

import io
import logging
import logging.handlers
import os

_LOG_BYTES = 1 << 20


class DaemonLog(logging.handlers.RotatingFileHandler):
    def __init__(self, store: str) -> None:
        super().__init__(f"{store}/daemon.log", maxBytes=_LOG_BYTES, backupCount=1, delay=True)
        self._has_stderr = False
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.raiseExceptions = False
        logging.getLogger("cowfs").addHandler(self)

    def _open(self) -> io.TextIOWrapper:
        fd = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        if self._has_stderr:
            os.dup2(fd, 2)
        return open(fd, "a", encoding="utf-8", errors="backslashreplace")

    def take_stderr(self) -> None:
        """From now on what libfuse and the interpreter print goes to the log, and follows its rotation."""
        self._has_stderr = True
        self._open().close()
