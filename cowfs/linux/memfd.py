"""A value in a memfd, which outlives this process for as long as another has the descriptor."""

import os

from cowfs.linux import libc


class Memfd:
    """Holds one byte string, which is replaced atomically."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = libc.memfd_create(b"cowfs") if fd is None else fd

    def get(self) -> bytes:
        return os.pread(self.fd, os.fstat(self.fd).st_size, 0)

    def put(self, data: bytes) -> None:
        """A kill at any moment leaves either the old bytes or the new."""
        with open(libc.memfd_create(b"cowfs"), "wb") as file:
            file.write(data)
            file.flush()
            os.dup2(file.fileno(), self.fd, inheritable=False)
