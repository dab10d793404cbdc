"""Finds the cowfs mount that holds a directory, from the kernel's mount table alone.

Hooks run this on every tool call, so it imports nothing that the interpreter has not loaded already.
"""

import os

from cowfs.errors import CowfsError

FILESYSTEM_TYPE = "fuse.cowfs"
ANNEX_TYPE = "fuse.cowfs-root"  # of a further root's own mount, whose source is that of its workspace's
HIDDEN_ROOT_PREFIX = ".cowfs-root-"  # of the unlisted names under which a mount serves further roots


class Mount:
    def __init__(self, workspace: str, socket: str, device: int) -> None:
        self.workspace = workspace
        self.socket = socket
        self.device = device


def _unescape(field: bytes, mark: bytes, width: int, base: int) -> bytes:
    first, *rest = field.split(mark)
    return first + b"".join(bytes([int(part[:width], base)]) + part[width:] for part in rest)


def unescape_path(field: bytes) -> str:
    return os.fsdecode(_unescape(field, b"\\", 3, 8))


def mounts() -> list[Mount]:
    """Every cowfs mount in this namespace, live or dead, oldest first."""
    with open("/proc/self/mountinfo", "rb") as table:
        lines = table.read().split(b"\n")
    marker = f" - {FILESYSTEM_TYPE} ".encode()
    found = []
    for line in lines:
        before, is_cowfs, after = line.partition(marker)
        if not is_cowfs:
            continue
        _, _, device, root, point, *_ = before.split(b" ")
        # A bind mount of a subdirectory is no workspace: paths would be relative to the wrong root.
        if root == b"/":
            major, minor = device.split(b":")
            workspace = unescape_path(point)
            socket = os.fsdecode(_unescape(after.split(b" ")[0], b"%", 2, 16))
            found.append(Mount(workspace, socket, os.makedev(int(major), int(minor))))
    return found


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def find_mount(directory: str) -> Mount | None:
    """The innermost mount at or above `directory`, which must be a real path."""
    holding = [mount for mount in reversed(mounts()) if is_within(directory, mount.workspace)]
    return max(holding, key=lambda mount: len(mount.workspace), default=None)


def current_directory() -> str:
    """The path of the current directory, even where a turn has deleted it or its mount has gone."""
    try:
        return os.getcwd()
    except OSError:
        link = os.readlink("/proc/self/cwd")
    path = link.removesuffix(" (deleted)")
    # In a detached mount the kernel's path starts at that mount's root, and only the shell knows the rest.
    remembered = os.environ.get("PWD", "")
    if os.path.isabs(remembered) and (real := os.path.realpath(remembered)).endswith(path.rstrip("/")):
        return real
    if path != link:
        return path
    raise CowfsError(
        "no_workspace", "the current directory is in a mount that is gone", "`cd` to it again, or use -C DIR"
    )
