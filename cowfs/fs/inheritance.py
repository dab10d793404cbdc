"""Takes over a connection from a daemon that has gone: its nodes, its open files and its requests."""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cowfs.fs import unanswered
from cowfs.linux import libc


class Inheritance(NamedTuple):
    device: int  # the mount's
    descriptors: Mapping[str, int]  # those that `Mount.bequest` gave
    requests: list[int]  # copies of those that had to wait
    files: list[int]  # any of these may be all that is left of a deleted file
    in_the_mount: list[int]  # closing one may wait for the mount to be served
    stuck_threads: Collection[int]


def sort_out(
    device: int, descriptors: Mapping[str, int], others: Mapping[int, str], stuck_threads: Collection[int]
) -> Inheritance:
    """`others` is what each further descriptor of the last daemon leads to."""
    found = Inheritance(device, descriptors, [], [], [], stuck_threads)
    for fd, target in others.items():
        if target.startswith(f"/memfd:{unanswered.COPY_NAME.decode()} "):
            found.requests.append(fd)
            continue
        os.set_inheritable(fd, False)
        (found.in_the_mount if libc.device_of(fd) == device else found.files).append(fd)
    return found
