"""Finds the cowfs mount that holds a directory, from the kernel's mount table alone, and cowfs's own files.

Hooks run this on every tool call, so it imports nothing that the interpreter has not loaded already.
"""

import os

from cowfs.errors import CowfsError

FILESYSTEM_TYPE = "fuse.cowfs"
# The type of an extra mount, which serves a root outside the workspace. It has the same source as the
# workspace's mount.
EXTRA_MOUNT_TYPE = "fuse.cowfs-root"
# A mount serves its attached roots under names with this prefix, which its listing omits.
HIDDEN_ROOT_PREFIX = ".cowfs-root-"
# The source of a fork's overlay begins with this. The id of the fork's newest layer follows.
FORK_SOURCE = "cowfs-fork:"


class Mount:
    """A cowfs mount: its workspace's path, its daemon's socket and its device number."""

    def __init__(self, workspace: str, socket: str, device: int) -> None:
        self.workspace = workspace
        self.socket = socket
        self.device = device


class MountPoint:
    """One line of /proc/PID/mountinfo, whose fields proc(5) describes."""

    def __init__(self, line: bytes) -> None:
        own, _, filesystem = line.partition(b" - ")
        number, parent, device, root, path, options, *tags = own.split(b" ")
        kind, source, *_ = filesystem.split(b" ")
        self.id, self.parent = int(number), int(parent)
        self.device = device  # as b"major:minor"
        self.root = _unescape(root, b"\\", 3, 8)  # the directory of the filesystem that is mounted
        self.path = _unescape(path, b"\\", 3, 8)
        self.is_writable = options.startswith(b"rw")
        self.is_shared = any(tag.startswith(b"shared:") for tag in tags)  # It propagates to other mounts.
        self.type = os.fsdecode(kind)
        self.source = source

    @property
    def device_number(self) -> int:
        return os.makedev(*map(int, self.device.split(b":")))


def _unescape(field: bytes, mark: bytes, width: int, base: int) -> str:
    """Decodes each `mark` that is followed by a byte's value, as `width` digits in `base`."""
    first, *rest = field.split(mark)
    return os.fsdecode(first + b"".join(bytes([int(part[:width], base)]) + part[width:] for part in rest))


def _table() -> list[bytes]:
    with open("/proc/self/mountinfo", "rb") as table:
        return table.read().split(b"\n")


def _forks(table: list[bytes]) -> list[str]:
    marker = f" - overlay {FORK_SOURCE}".encode()
    return [MountPoint(line).path for line in table if marker in line]


def mounts(table: list[bytes] | None = None) -> list[Mount]:
    """Every cowfs mount in this namespace, live or dead, oldest first, except one that a fork covers."""
    table, marker = table or _table(), f" - {FILESYSTEM_TYPE} ".encode()
    covered = _forks(table)
    ours = [MountPoint(line) for line in table if marker in line]
    # A bind mount of a subdirectory is no workspace: paths would be relative to the wrong root.
    return [
        Mount(each.path, _unescape(each.source, b"%", 2, 16), each.device_number)
        for each in ours
        if each.root == "/" and each.path not in covered
    ]


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def outside_git_directory(workspace: str, *roots: str) -> str | None:
    """The git directory of a workspace that is a linked worktree or a submodule, unless it is in a root."""
    if not os.path.isfile(f"{workspace}/.git"):
        return None
    from pathlib import Path  # late, since hooks and `run --fork` must start quickly

    try:
        gitdir = Path(workspace, ".git").read_bytes().removeprefix(b"gitdir:").strip()
        directory = Path(workspace, os.fsdecode(gitdir))
        if (directory / "commondir").exists():
            directory /= os.fsdecode((directory / "commondir").read_bytes().strip())
        real = str(directory.resolve(strict=True))
    except (OSError, ValueError):
        return None
    return None if any(is_within(real, top) for top in (workspace, *roots)) else real


def fork_holding(directory: str, table: list[bytes] | None = None) -> str | None:
    """The top of the fork that this process sees at `directory` in place of the workspace, if any."""
    return next((path for path in _forks(table or _table()) if is_within(directory, path)), None)


def require_outside_forks(directory: str, table: list[bytes] | None = None) -> None:
    if path := fork_holding(directory, table):
        raise CowfsError(
            "in_fork",
            f"this is a fork of {path}, in which cowfs records no steps and changes nothing",
            "run cowfs outside the fork, where `cowfs diff --fork NAME` shows what has changed in it",
        )


def find_mount(directory: str) -> Mount | None:
    """The innermost mount at or above `directory`, which must be a real path. Inside a fork it raises."""
    require_outside_forks(directory, table := _table())
    holding = [mount for mount in reversed(mounts(table)) if is_within(directory, mount.workspace)]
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


def state_home() -> str:
    if home := os.environ.get("COWFS_HOME"):
        return os.path.abspath(os.path.expanduser(home))
    return os.path.join(xdg_directory("XDG_STATE_HOME", "~/.local/state"), "cowfs")


def xdg_directory(variable: str, default: str) -> str:
    # The XDG specification has relative values ignored; one could lead into the workspace.
    given = os.environ.get(variable, "")
    return os.path.abspath(given if os.path.isabs(given) else os.path.expanduser(default))
