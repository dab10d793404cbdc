"""The inodes of a mount that processes have open or mapped, as far as /proc lets this process see."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from cowfs.linux import libc
from cowfs.linux.deadline import within
from cowfs.linux.holders import other_processes

_MAPPING = re.compile(rb"^\S+ \S+ \S+ (\w+):(\w+) (\d+) ", re.MULTILINE)
_SECONDS_FOR_MAPS = 5


def open_inodes(is_ours: Callable[[int], bool]) -> set[int]:
    """`is_ours` knows the mount's devices. No request reaches it."""
    pids = other_processes()
    # Reading `maps` waits while that process is in a munmap, which may itself wait for the mount.
    mapped = within(_SECONDS_FOR_MAPS, lambda: set(_mapped(pids))) or set()
    return {inode for device, inode in (*mapped, *_opened(pids)) if is_ours(device)}


def _opened(pids: list[int]) -> Iterator[tuple[int, int]]:
    for pid in pids:
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    fd = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH)
                    try:
                        yield libc.device_and_inode_of(fd)
                    finally:
                        os.close(fd)


def _mapped(pids: list[int]) -> Iterator[tuple[int, int]]:
    for pid in pids:
        with contextlib.suppress(OSError):
            for major, minor, inode in set(_MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes())):
                yield os.makedev(int(major, 16), int(minor, 16)), int(inode)
