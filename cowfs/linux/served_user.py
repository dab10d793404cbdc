"""The user whom a root process serves, under `sudo cowfs enable`. docs/docker.md lists what follows from it.

That user must gain nothing outside the workspace. The fact is kept in the environment, so that it holds
from a process's first line and through every handover. Only root can set a root process's environment.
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
        """For good."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)
        os.environ.update(self.variables())


@functools.cache
def user() -> User | None:
    """None in every process but those that root runs for a user."""
    uid = os.environ.get(UID_VARIABLE)
    return User.with_uid(int(uid)) if uid and os.geteuid() == 0 else None


def preferences() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(PREFERENCES_VARIABLE, "{}")))


def refusal(what: str) -> CowfsError:
    hint = "`cowfs disable`, then `cowfs enable` without sudo, gives the workspace a daemon of your own"
    return CowfsError("forbidden", f"{what} is not available where the daemon runs as root for you", hint)


@contextlib.contextmanager
def users_rights() -> Iterator[None]:
    """For a look outside the workspace: this thread reaches only the files that the served user can.

    The filesystem ids and the capabilities belong to the thread. The process has the user's groups already.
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
    """The user can replace any directory on the way to a workspace with a symlink, at any moment."""
    if (served := user()) and (os.fstat(fd).st_uid, os.readlink(f"/proc/self/fd/{fd}")) != (served.uid, path):
        raise CowfsError(
            "forbidden",
            f"{path} is not a directory of {served.name}'s any more, so root will not serve it",
            "put the project back, or `cowfs disable` it",
        )


@contextlib.contextmanager
def without_symlinks(path: str) -> Iterator[str]:
    """A path to the same name that no symlink, made meanwhile in place of a parent, can redirect."""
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
