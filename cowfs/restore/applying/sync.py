"""Syncs what a restore wrote, so that a power cut after the command has returned loses none of it."""

import errno
import os
from collections.abc import Iterator, Sequence
from stat import S_IFDIR, S_IFREG

from cowfs.capture.kernel import Touched
from cowfs.capture.recorder import Recorder
from cowfs.linux import filesystems, libc
from cowfs.linux.syncing import fsync_each, is_syncfs_cheaper
from cowfs.tree.nodes import Node

_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_GONE = (errno.ENOENT, errno.ESTALE, errno.ELOOP)  # It was removed or replaced underneath the mount since.


def sync_restore(
    recorder: Recorder, touched: Sequence[Touched], tree_roots: set[Node], files_in_trees: int
) -> None:
    """Raises OSError. A symlink or special file cannot be opened, so it is synced with its directory."""
    recorder.make_durable()  # The pre-images must reach the disk before the writes that overwrote them do.
    written = {each.node for each in touched if each.event != "deleted"} | {
        each.directory for each in touched
    }
    nodes = [
        node
        for node in written | tree_roots
        if node.kind in (S_IFREG, S_IFDIR) and (node.parent or node is recorder.tree.root)
    ]
    opener = _Opener(recorder)
    directories = [node for node in nodes if node.kind == S_IFDIR]
    if is_syncfs_cheaper(len(nodes) + files_in_trees) and _sync_filesystems(opener.each(directories)):
        return
    fsync_each(opener.each(nodes))
    fsync_each(opener.beneath(list(tree_roots)))
    if opener.missed_a_file:
        _sync_filesystems(opener.each([recorder.tree.root, *directories]))


def _sync_filesystems(descriptors: Iterator[int]) -> bool:
    """Calls syncfs once for each filesystem.

    Returns False if one is not local: on FUSE it does not reach the disk.
    """
    synced, is_enough = set(), True
    for fd in descriptors:
        try:
            if (device := os.fstat(fd).st_dev) not in synced:
                synced.add(device)
                libc.syncfs(fd)
                is_enough &= filesystems.is_local(fd)
        finally:
            os.close(fd)
    return is_enough and bool(synced)


class _Opener:
    """Opens files for fsync, which does not accept an O_PATH descriptor. The caller closes what it yields."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.missed_a_file = False

    def each(self, nodes: Sequence[Node]) -> Iterator[int]:
        for node in nodes:
            try:
                with self._recorder.lock:
                    fd = os.open(f"/proc/self/fd/{self._recorder.tree.fd(node)}", _READ)
            except OSError as error:
                self._note(error)
            else:
                yield fd

    def beneath(self, directories: Sequence[Node]) -> Iterator[int]:
        for fd in self.each(directories):
            yield from self._walk(fd)

    def _walk(self, directory: int) -> Iterator[int]:
        try:
            for name, is_directory in self._entries(directory):
                try:
                    fd = os.open(name, _READ | os.O_NOFOLLOW, dir_fd=directory)
                except OSError as error:
                    self._note(error)
                else:
                    yield from self._walk(fd) if is_directory else [fd]
        except BaseException:
            os.close(directory)
            raise
        yield directory

    def _entries(self, directory: int) -> list[tuple[str, bool]]:
        """Its regular files and directories, and whether each is a directory."""
        try:
            with os.scandir(directory) as listing:
                found = [(entry, entry.is_dir(follow_symlinks=False)) for entry in listing]
            return [(e.name, is_dir) for e, is_dir in found if is_dir or e.is_file(follow_symlinks=False)]
        except OSError as error:
            self._note(error)
            return []

    def _note(self, error: OSError) -> None:
        # A deep tree, or a low limit, may also leave no descriptor to open a file with.
        if error.errno in (errno.EACCES, errno.EPERM, errno.EMFILE, errno.EWOULDBLOCK):
            self.missed_a_file = True
        elif error.errno not in _GONE:
            raise error
