"""The fork server's child, which mounts the bases and each fork's overlay in a mount namespace of its own.

It hands out detached copies of those mounts, which commands attach in their own namespaces. So all commands
in one fork share one overlay, as overlayfs requires, and all forks of one base share its page cache.
"""

import errno
import os
import shutil
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from cowfs.errors import CowfsError
from cowfs.forks import channel
from cowfs.linux import libc, namespaces
from cowfs.locate import FORK_SOURCE

PROCESS_NAME = "cowfs-mounter"
_NEEDS = "it takes /dev/fuse and overlayfs, and without root Linux 5.11"


def main(server: socket.socket, directory: str) -> None:
    """Answers the server's requests until it goes."""
    libc.name_thread(PROCESS_NAME.encode())
    with suppress(ConnectionError):
        try:
            is_a_user = namespaces.enter()
            _move_into(directory)
        except (CowfsError, OSError) as error:
            channel.send(server, {"error": _explained(error, _NEEDS).as_json()})
            return
        channel.send(server, {"is_a_user": is_a_user})
        while True:
            request, _ = channel.receive(server)
            try:
                fds = _answer(request, is_a_user)
            except (CowfsError, OSError) as error:
                hint = f"{_NEEDS}; the store must be on a local disk, and in a container on a volume"
                channel.send(server, {"error": _explained(error, hint).as_json()})
                continue
            channel.send(server, {}, fds)
            for fd in fds:
                os.close(fd)


def _answer(request: dict[str, Any], is_a_user: bool) -> list[int]:
    match request:
        case {"mount_base": name}:
            return [_mount_base(f"../bases/{name}")]
        case {"unmount_base": name}:
            libc.umount(f"../bases/{name}", libc.MNT_DETACH)
            os.rmdir(f"../bases/{name}")
        case {"unmount": top}:
            _unmount(top)
        case _:
            return [_mount(request, is_a_user)]
    return []


def _explained(error: CowfsError | OSError, hint: str) -> CowfsError:
    if isinstance(error, CowfsError):
        return error
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "cannot mount the fork: the disk under its layers is full"
        return CowfsError("store_full", message, "free some disk, or `cowfs discard` a fork")
    return CowfsError("mount_failed", f"cannot mount the overlay: {error.strerror}", hint)


def _move_into(directory: str) -> None:
    """Makes the directory of the forks the root, with the FUSE device in `bases`, and moves into `layers`."""
    namespaces.mount(directory, directory, namespaces.MS_BIND)
    os.chdir(directory)
    Path("bases").mkdir(exist_ok=True)
    namespaces.mount("tmpfs", "bases", 0, "tmpfs", "mode=700")
    Path("bases/fuse").touch()
    namespaces.mount("/dev/fuse", "bases/fuse", namespaces.MS_BIND)
    # Copies of the other mounts would keep their disks busy. A root that is an initramfs cannot be left.
    with suppress(OSError):
        namespaces.make_current_directory_the_root()
    # The options of a mount must fit in one page, so layers are named by short relative paths.
    os.chdir("layers")


def _mount_base(target: str) -> int:
    """Mounts FUSE, and returns the descriptor on which its requests arrive."""
    os.mkdir(target)
    # The kernel accepts only a /dev/fuse descriptor that was opened in the mount's user namespace.
    with open("../bases/fuse", "r+b", buffering=0) as device:
        fd = device.fileno()
        options = f"fd={fd},rootmode=40000,user_id={os.geteuid()},group_id={os.getegid()},allow_other"
        namespaces.mount("cowfs-base", target, namespaces.MS_RDONLY | namespaces.MS_NODEV, "fuse", options)
        return os.dup(fd)


def _mount(request: dict[str, Any], is_a_user: bool) -> int:
    """Mounts one root of a fork unless it is mounted, and returns a detached copy of the mount."""
    top, root = request["layers"][0], request["root"]
    if is_a_user and request["xattrs"] == "trusted":
        raise CowfsError("forbidden", "root made this fork, and only root can mount it", "run it as root")
    target = f"{top}/work/{root}.mount"
    if not os.path.ismount(target):
        try:
            _mount_overlay(request, target)
        except OSError:
            if not request["is_temporary"]:
                raise
            # Some filesystems, such as a container's own overlay, cannot be an upper layer.
            namespaces.mount("tmpfs", top, 0, "tmpfs", "mode=700")
            _mount_overlay(request, target)
    return namespaces.detached_copy(target)


def _mount_overlay(request: dict[str, Any], target: str) -> None:
    top, root = request["layers"][0], request["root"]
    upper, *frozen = (f"{layer}/{root}" for layer in request["layers"])
    lower, work = [*filter(os.path.exists, frozen), f"../bases/{request['base']}"], f"{top}/work/{root}"
    for directory in (work, target):
        os.makedirs(directory, exist_ok=True)
    if not os.path.exists(upper):
        _make_like(lower[0], upper)
    # Without `index` and `metacopy`, a file in a layer is whole, and the layer can be stacked under others.
    options = f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work},index=off,metacopy=off"
    # Only root may use redirect_dir. For other users, renaming a directory fails with EXDEV.
    options += ",redirect_dir=on" if request["xattrs"] == "trusted" else ",userxattr"
    # With `volatile`, nothing is ever synced.
    namespaces.mount(
        f"{FORK_SOURCE}{top}", target, 0, "overlay", options + ",volatile" * request["is_temporary"]
    )
    # overlayfs mounts read-only, with no error, if it cannot make its work directory.
    if os.statvfs(target).f_flag & os.ST_RDONLY:
        libc.umount(target, libc.MNT_DETACH)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _make_like(below: str, upper: str) -> None:
    """Makes an upper directory. The top of an overlay has its attributes, and not those of a lower one."""
    unfinished, was = Path(f"{upper}.new"), os.stat(below)
    unfinished.mkdir(exist_ok=True)
    os.chown(unfinished, was.st_uid, was.st_gid)
    shutil.copystat(below, unfinished)
    for name in os.listxattr(unfinished):
        if name.startswith(("trusted.overlay.", "user.overlay.")):
            os.removexattr(unfinished, name)
    unfinished.rename(upper)


def _unmount(top: str) -> None:
    for target in filter(os.path.ismount, Path(top, "work").glob("*.mount")):
        # Dropping the last reference to an overlay syncs the whole disk, which nobody should wait for.
        last = os.open(target, os.O_PATH)
        libc.umount(str(target), libc.MNT_DETACH)
        threading.Thread(target=os.close, args=(last,)).start()
