"""Limits what a daemon that runs as root does to files on behalf of an ordinary user.

The mount is nosuid and nodev, but the directory underneath need not be, and the user can control what a
restore writes, through a merge or an imported history. So a restore must neither make nor alter anything that
grants another user's rights: a setuid or setgid program, a file with capabilities, or a device.
"""

import contextlib
import errno
import os
from collections.abc import Collection
from stat import S_IFBLK, S_IFCHR, S_IFMT, S_ISDIR, S_ISGID, S_ISREG, S_ISUID

import msgspec

from cowfs.linux import served_user
from cowfs.store.records import Meta

WITHHELD = "restored without its setuid or setgid bit or its privileged attributes, which only root may set"
_ORDINARY_XATTRS = (b"user.", b"system.posix_acl_", b"security.selinux")


def foreign_bits(mode: int, uid: int, gid: int, own_uid: int, own_groups: Collection[int]) -> int:
    """Those of a file's setuid and setgid bits that would give this user an id that they do not have."""
    if S_ISDIR(mode):
        return 0
    return mode & ((S_ISUID if uid != own_uid else 0) | (S_ISGID if gid not in own_groups else 0))


def granted(mode: int, uid: int, gid: int, caller: tuple[int, int]) -> int:
    """The part of `mode` that a caller of the mount may set on a file with this owner and group.

    Nothing is removed if the caller is root or the daemon's own user, or if a root daemon serves no
    particular user. The kernel, which knows the caller's groups, has then decided.
    """
    user, daemon = served_user.user(), os.geteuid()
    if caller[0] in (0, daemon) or (daemon == 0 and user is None):
        return mode
    groups = [caller[1], *(user.groups if user and user.uid == caller[0] else ())]
    return mode & ~foreign_bits(mode, uid, gid, caller[0], groups)


def restorable(meta: Meta) -> Meta:
    """`meta` without what a restore may not set."""
    if (user := served_user.user()) is None:
        return meta
    mode = meta.mode & ~foreign_bits(meta.mode, meta.uid, meta.gid, user.uid, user.groups)
    xattrs = meta.xattrs and {k: v for k, v in meta.xattrs.items() if k.startswith(_ORDINARY_XATTRS)}
    return msgspec.structs.replace(meta, mode=mode, xattrs=xattrs)


class RestoreLimits:
    """Checks that raise PermissionError for what a restore may not do.

    `handle` must refer to the inode that `info` describes.
    """

    def __init__(self, user: served_user.User) -> None:
        self._user = user

    def check_new(self, mode: int) -> None:
        if _is_device(mode) or (mode & (S_ISUID | S_ISGID) and not S_ISDIR(mode)):
            raise _refusal("make a device or a setuid file")

    def check_contents(self, info: os.stat_result, handle: int | bytes) -> None:
        if self._foreign_bits(info.st_mode, info) or _has_capabilities(info, handle):
            raise _refusal("change a file that is setuid, setgid or has capabilities")

    def check_owner_and_mode(
        self, info: os.stat_result, handle: int | bytes, mode: int | None, chown: bool
    ) -> None:
        self._check_whose(info)
        if mode is None:
            return  # A chown alone takes the privileges away.
        mode |= S_IFMT(info.st_mode)
        is_set_id = mode & (S_ISUID | S_ISGID) and not S_ISDIR(mode)
        if self._foreign_bits(mode, info) or (chown and is_set_id) or _has_capabilities(info, handle):
            raise _refusal("set the mode of a file that is setuid, setgid or has capabilities")

    def check_xattr(self, info: os.stat_result, handle: int | bytes, key: bytes, value: bytes | None) -> None:
        self._check_whose(info)
        if key.startswith(_ORDINARY_XATTRS):
            self.check_contents(info, handle)  # An ACL could let the user write to it.
        elif value is not None:
            raise _refusal(f"set {os.fsdecode(key)}")

    def _check_whose(self, info: os.stat_result) -> None:
        if _is_device(info.st_mode):
            raise _refusal("change a device")
        # Its other name may be outside the workspace.
        if info.st_nlink > 1 and not S_ISDIR(info.st_mode) and info.st_uid != self._user.uid:
            raise _refusal("change the owner or permissions of another user's hard-linked file")

    def _foreign_bits(self, mode: int, info: os.stat_result) -> int:
        return foreign_bits(mode, info.st_uid, info.st_gid, self._user.uid, self._user.groups)


def _is_device(mode: int) -> bool:
    return S_IFMT(mode) in (S_IFBLK, S_IFCHR)


def _has_capabilities(info: os.stat_result, handle: int | bytes) -> bool:
    with contextlib.suppress(OSError):
        return S_ISREG(info.st_mode) and bool(os.getxattr(handle, "security.capability"))
    return False


def _refusal(action: str) -> PermissionError:
    return PermissionError(errno.EPERM, f"a daemon that runs as root for you does not {action}")
