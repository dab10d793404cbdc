"""The user that the command runs as."""

import contextlib
import grp
import os
import pwd
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from cowfs.container import kernel
from cowfs.errors import CowfsError
from cowfs.linux import libc

_NO_ID = 2**32 - 1  # setresuid takes this for "unchanged", which would leave the command root.


@dataclass(frozen=True)
class Guest:
    """The unprivileged user and group of the confined command."""

    uid: int
    gid: int

    def become(self) -> None:
        """Drops privileges permanently.

        With an empty bounding set, not even user 0 regains a capability on exec.
        """
        for capability in range(kernel.capabilities("CapBnd").bit_length()):
            libc.prctl(libc.PR_CAPBSET_DROP, capability)
        os.setgroups(self._groups())
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)
        kernel.clear_capabilities()
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)

    def _groups(self) -> list[int]:
        """The guest's groups, and those from `--group-add` or a pod's fsGroup, but none of root's."""
        added = set(os.getgroups()) - set(os.getgrouplist("root", 0))
        account = _account(self.uid)
        return sorted(added.union(os.getgrouplist(account.pw_name, self.gid) if account else ()))

    def environment(self) -> dict[str, str]:
        """The command's variables. The container engine started root, so HOME and USER must be corrected."""
        variables = dict(os.environ)
        account, root = _account(self.uid), _account(0)
        if account:
            variables["USER"] = variables["LOGNAME"] = account.pw_name
        if self.uid == 0 or variables.get("HOME") not in (None, "/", root and root.pw_dir):
            return variables
        variables["HOME"] = "/"
        if account and os.path.isdir(account.pw_dir):
            variables["HOME"] = account.pw_dir
        else:
            with contextlib.suppress(OSError):  # A read-only container has nowhere to put one.
                variables["HOME"] = tempfile.mkdtemp(prefix="home-", dir="/tmp")
                os.chown(variables["HOME"], self.uid, self.gid)
        return variables


def owner_of(directory: str) -> Guest:
    info = os.stat(directory)
    return Guest(info.st_uid, info.st_gid)


def parse(text: str) -> Guest:
    """USER or USER:GROUP, each a number or a name."""
    user, _, group = (part.strip() for part in text.partition(":"))
    uid = _number(user, "user", lambda name: pwd.getpwnam(name).pw_uid)
    if group:
        return Guest(uid, _number(group, "group", lambda name: grp.getgrnam(name).gr_gid))
    account = _account(uid)
    return Guest(uid, account.pw_gid if account else uid)


def _number(word: str, kind: str, look_up: Callable[[str], int]) -> int:
    if word.isdecimal() and len(word) <= 10 and int(word) < _NO_ID:
        return int(word)
    try:
        return look_up(word)
    except KeyError:
        raise CowfsError(
            "usage",
            f"there is no {kind} {word!r} in this container",
            "give --user or COWFS_USER as numbers, such as 1000:1000",
        ) from None


def _account(uid: int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(uid)
    except KeyError:
        return None
