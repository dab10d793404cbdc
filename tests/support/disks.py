"""Small disks of a test's own, to fill up or to cut the power of."""

import contextlib
import os
import subprocess
from pathlib import Path


def _run(*command):
    subprocess.run(list(map(str, command)), check=True)


class Disks:
    def __init__(self, root):
        self._root = root
        self.points = []

    def image_of(self, point):
        return self._root / f"{point.name}.img"

    def mount(self, point, kind, megabytes):
        point.mkdir(exist_ok=True)
        if kind == "tmpfs":
            _run("mount", "-t", "tmpfs", "-o", f"size={megabytes}M", "tmpfs", point)
        else:
            _run("truncate", "-s", f"{megabytes}M", self.image_of(point))
            _run("mkfs.ext4", "-q", "-m0", "-b4096", self.image_of(point))
            _run("mount", "-o", "loop", self.image_of(point), point)
            (point / "lost+found").rmdir()
        self.points.append(point)

    def keep_what_is_on(self, point):
        """Only what the filesystem has sent to its disk is in the image."""
        _run("cp", "--sparse=always", self.image_of(point), f"{self.image_of(point)}.cut")

    def come_back_as_kept(self, point):
        _run("umount", "--lazy", point)
        os.rename(f"{self.image_of(point)}.cut", self.image_of(point))
        _run("mount", "-o", "loop", self.image_of(point), point)


def fill(directory):
    """Takes every free block, and returns the file that holds them."""
    filler = Path(directory) / "filler"
    with open(filler, "ab", buffering=0) as file:
        for size in (1 << 20, 4096, 4096):
            with contextlib.suppress(OSError):
                while True:
                    file.write(b"x" * size)
            os.fsync(file.fileno())
    return filler


def holds(directory, needle):
    return [
        path.name for path in Path(directory).rglob("*") if path.is_file() and needle in path.read_bytes()
    ]
