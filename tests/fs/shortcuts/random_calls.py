"""Seeded system calls, most of them the plain ones that C carries out, mixed with those that it must not."""

import errno
import os
import random
import struct

from cowfs.linux import libc

FILLED_BEFORE_NS = 10**18
_DIRECTORIES = ["", "a/", "b/", "a/c/", "new/", "new/c/"]
_NAMES = ["f", "g", "h", "i", "j", "k", "l", "m", "c", "new", "db-wal", "\udcff" * 255]
_SIZES = [0, 1, 10, 10, 300, 300, 4096, 70_000]


def fill(top):
    rng = random.Random(0)
    for directory in _DIRECTORIES[:4]:
        (top / directory).mkdir(exist_ok=True)
        for name in _NAMES[:8]:
            (top / directory / name).write_bytes(rng.randbytes(rng.choice(_SIZES)))
    os.link(top / "a/f", top / "b/linked")
    os.setxattr(top / "a/g", "user.kept", b"1")
    os.setxattr(top / "a/c", "user.kept", b"2")
    (top / "a/h").chmod(0o200)
    (top / "b").chmod(0o2775)
    for path in sorted([top, *top.rglob("*")]):
        os.utime(path, ns=(0, rng.randrange(FILLED_BEFORE_NS)))


def _plain_acl(mode):
    entries = [(0x01, mode >> 6), (0x04, mode >> 3 & 7), (0x20, mode & 7)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry, -1) for entry in entries)


class RandomCalls:
    """Makes the same calls for the same seed, whatever their results."""

    def __init__(self, top, seed):
        self._top = os.open(top, os.O_RDONLY)
        self._at = {"dir_fd": self._top}
        self._rng = random.Random(seed)
        self._open = []

    def close(self):
        """Returns the contents of the files that were kept open, many of them deleted by now."""
        contents = [os.pread(fd, 1 << 20, 0) for fd in self._open]
        for fd in (*self._open, self._top):
            os.close(fd)
        return contents

    def next(self):
        """Makes one call, and returns what it was and how it ended."""
        rng = self._rng
        kinds = {"create": 8, "save": 6, "unlink": 9, "mkdir": 4, "rmdir": 5, "rename": 4, "temporary": 2}
        kinds |= dict.fromkeys(["link", "symlink", "append", "chmod", "keep_open", "rename_flags"], 1)
        (kind,) = rng.choices(list(kinds), list(kinds.values()))
        path, other = (rng.choice(_DIRECTORIES) + rng.choice(_NAMES) for _ in range(2))
        data, mode = rng.randbytes(rng.choice(_SIZES)), rng.choice([0o644, 0o666, 0o755, 0o400])
        try:
            getattr(self, f"_{kind}")(path, other, data, mode)
        except OSError as error:
            return kind, path, other, errno.errorcode[error.errno]
        return kind, path, other, "done"

    def _write(self, path, flags, data, mode, acl=b""):
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | flags, mode, **self._at)
        try:
            if acl:
                os.setxattr(fd, "system.posix_acl_access", acl)
            if data:
                os.write(fd, data)
        finally:
            os.close(fd)

    def _create(self, path, other, data, mode):
        self._write(path, os.O_CREAT | os.O_EXCL, data, mode)

    def _save(self, path, other, data, mode):
        self._write(f"{other[:20]}.tmp", os.O_CREAT | os.O_EXCL, data, 0o600, _plain_acl(mode))
        self._rename(f"{other[:20]}.tmp", path)

    def _temporary(self, path, other, data, mode):
        self._create(path, other, data, mode)
        self._unlink(path)

    def _append(self, path, other, data, mode):
        self._write(path, os.O_APPEND, data, mode)

    def _unlink(self, path, *_):
        os.unlink(path, **self._at)

    def _mkdir(self, path, other, data, mode):
        os.mkdir(path if data[1:] else os.path.dirname(path) or "new", mode | 0o700, **self._at)

    def _rmdir(self, path, *_):
        os.rmdir(path, **self._at)

    def _rename(self, path, other, *_):
        os.rename(path, other, src_dir_fd=self._top, dst_dir_fd=self._top)

    def _rename_flags(self, path, other, data, mode):
        flags = libc.RENAME_EXCHANGE if mode == 0o644 else libc.RENAME_NOREPLACE
        libc.renameat2(self._top, os.fsencode(path), self._top, os.fsencode(other), flags)

    def _link(self, path, other, *_):
        os.link(path, other, src_dir_fd=self._top, dst_dir_fd=self._top, follow_symlinks=False)

    def _symlink(self, path, *_):
        os.symlink("nowhere", path, **self._at)

    def _chmod(self, path, other, data, mode):
        os.chmod(path, mode | 0o700, **self._at)

    def _keep_open(self, path, *_):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW, **self._at)
        try:
            os.pread(fd, 1, 0)
        except IsADirectoryError:
            os.close(fd)
            raise
        self._open.append(fd)
