"""Enters a private mount namespace, which needs no privilege where user namespaces are allowed."""

import ctypes
import errno
import os

from cowfs.errors import CowfsError
from cowfs.linux import libc

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_REMOUNT = 1, 2, 4, 32
MS_BIND, MS_REC, MS_PRIVATE, MS_SLAVE = 4096, 16384, 1 << 18, 1 << 19
# These calls have the same numbers on all common architectures, and glibc wraps them only from 2.36 on.
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT = 428, 429
_AT_FDCWD, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = -100, 1, 4

# Each sysctl, with the value at which it forbids user namespaces and one that allows them.
_SYSCTLS = (
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)
_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, flags: int, filesystem: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, filesystem))
    libc.checked(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)), target)


def detached_copy(path: str) -> int:
    """Returns a descriptor of a copy of the mount at `path`, which `attach` can mount in any namespace."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC
    return libc.checked(_libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags), path)


def attach(detached: int, path: str) -> None:
    target = _AT_FDCWD, os.fsencode(path)
    libc.checked(_libc.syscall(_SYS_MOVE_MOUNT, detached, b"", *target, _MOVE_MOUNT_F_EMPTY_PATH), path)


def make_current_directory_the_root() -> None:
    """Drops every other mount of this namespace. The current directory must be a mount point."""
    libc.checked(_libc.pivot_root(b".", b"."))
    libc.umount(".", libc.MNT_DETACH)


def unshare(flags: int) -> None:
    libc.checked(_libc.unshare(flags), "unshare")


def enter() -> bool:
    """Moves this process, which must have one thread, into a new mount namespace.

    Mounts made outside still propagate in. Returns whether a user namespace was needed too. In one, the user
    and group keep their ids, all others read as 65534, and the right to mount ends at the next `execve`.
    Raises `no_namespaces`, with the cause and the remedy.
    """
    try:
        try:
            unshare(CLONE_NEWNS)
            took_a_user_namespace = False
        except PermissionError:
            _enter_as_a_user()
            took_a_user_namespace = True
        mount("none", "/", MS_REC | MS_SLAVE)
    except OSError as error:
        raise refusal(error) from None
    return took_a_user_namespace


def _enter_as_a_user() -> None:
    uid, gid = os.geteuid(), os.getegid()
    unshare(CLONE_NEWUSER | CLONE_NEWNS)
    # user_namespaces(7): without privilege, gid_map can be written only once setgroups is denied.
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def refusal(error: OSError) -> CowfsError:
    """Explains why a namespace could not be made, naming the sysctl if one forbids it."""
    for name, forbidding, allowing in _SYSCTLS:
        if _sysctl(name) == forbidding:
            return CowfsError(
                "no_namespaces",
                f"this machine forbids user namespaces: {name} is {forbidding}",
                f"`sudo sysctl {name}={allowing}` allows them",
            )
    if error.errno == errno.ENOSPC:
        cause, remedy = "the limit on their number or nesting is reached", "raise user.max_user_namespaces"
    else:
        cause = str(error.strerror)
        remedy = "in a container, allow `unshare` and `mount` in its seccomp and AppArmor profiles"
    return CowfsError("no_namespaces", f"cannot make a user and mount namespace: {cause}", remedy)


def _sysctl(name: str) -> str:
    try:
        with open(f"/proc/sys/{name.replace('.', '/')}") as file:
            return file.read().strip()
    except OSError:
        return ""
