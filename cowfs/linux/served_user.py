"""The user for whom a root daemon runs, after `sudo cowfs enable`.

That user must gain no access outside the workspace. The uid is kept in an environment variable, so that it
applies from a process's first line and through every handover. Only root can set a root process's
environment.
"""

import contextlib
import ctypes
import functools
import json
import os
import pwd
from collections.abc import Iterator
from typing import Any, NamedTuple

from cowfs.errors import CowfsError

UID_VARIABLE = "SERVED_UID_OF_COWFS"
SOCKET_VARIABLE = "SERVED_SOCKET_OF_COWFS"
# JSON that the user's own process sent: its "settings" and its "path". It is checked wherever it is used.
PREFERENCES_VARIABLE = "SERVED_PREFERENCES_OF_COWFS"
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


class User(NamedTuple):
    """An account from the password database, with its groups."""

    uid: int
    gid: int
    groups: list[int]
    name: str
    home: str

    @classmethod
    def with_uid(cls, uid: int) -> "User":
        try:
            account = pwd.getpwuid(uid)
        except KeyError:
            raise CowfsError("forbidden", f"user {uid} has no account", "add one with `useradd`") from None
        groups = os.getgrouplist(account.pw_name, account.pw_gid)
        return cls(uid, account.pw_gid, groups, account.pw_name, account.pw_dir)

    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}

    def popen_options(self, variables: dict[str, str]) -> dict[str, Any]:
        """Makes `subprocess` run a program as this user, with nothing of root's environment."""
        environment = {"PATH": os.defpath, **variables, **self.variables()}
        return {"user": self.uid, "group": self.gid, "extra_groups": self.groups, "env": environment}

    def become(self) -> None:
        """Switches this process to the user, irreversibly."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)
        os.environ.update(self.variables())


@functools.cache
def user() -> User | None:
    """The served user, or None unless this is a root process that runs for one."""
    uid = os.environ.get(UID_VARIABLE)
    return User.with_uid(int(uid)) if uid and os.geteuid() == 0 else None


def preferences() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(PREFERENCES_VARIABLE, "{}")))


def refusal(what: str) -> CowfsError:
    hint = "`cowfs disable`, then `cowfs enable` without sudo, gives the workspace a daemon of your own"
    return CowfsError("forbidden", f"{what} is not available where the daemon runs as root for you", hint)


@contextlib.contextmanager
def users_rights() -> Iterator[None]:
    """Within the block, this thread can access only the files that the served user can.

    Use it for any path outside the workspace. The filesystem ids and the capabilities are per thread, and the
    process already has the user's groups.
    """
    if (served := user()) is None:
        yield
        return
    header, held = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _libc.capget(header, held)
    idle = (ctypes.c_uint32 * 6)(0, held[1], held[2], 0, held[4], held[5])  # none is effective
    _libc.setfsgid(served.gid)
    _libc.setfsuid(served.uid)
    try:
        # setfsuid reports no failure, but returns the present id when it is given an invalid one.
        if _libc.capset(header, idle) or _libc.setfsuid(-1) & 0xFFFFFFFF != served.uid:
            raise PermissionError(f"cannot take on the rights of {served.name}")
        yield
    finally:
        _libc.setfsuid(0)
        _libc.setfsgid(os.getegid())
        _libc.capset(header, held)


def require_users_directory(fd: int, path: str) -> None:
    """Raises unless `fd` is the served user's directory at `path`.

    The user can replace any directory on the way to a workspace with a symlink, at any moment.
    """
    if (served := user()) and (os.fstat(fd).st_uid, os.readlink(f"/proc/self/fd/{fd}")) != (served.uid, path):
        raise CowfsError(
            "forbidden",
            f"{path} is no longer a directory that {served.name} owns, so root will not serve it",
            "put the project back, or `cowfs disable` it",
        )


@contextlib.contextmanager
def without_symlinks(path: str) -> Iterator[str]:
    """Yields a path to the same name that the served user cannot redirect by swapping in a symlink."""
    if user() is None:
        yield path
        return
    above, name = os.path.split(path)
    parent = os.open(above, os.O_PATH | os.O_DIRECTORY)
    try:
        if os.readlink(f"/proc/thread-self/fd/{parent}") != above:
            raise PermissionError(f"{above} has been replaced")
        yield f"/proc/thread-self/fd/{parent}/{name}"
    finally:
        os.close(parent)
