"""Decides which paths the `protect` patterns keep an agent from changing.

A file is protected if any way to it is: its path, a symlink that leads to it, or another hard link.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from stat import S_IFLNK

from cowfs.capture import symlinks
from cowfs.capture.deferred import Deferred
from cowfs.capture.policy import matcher
from cowfs.capture.roots import Roots
from cowfs.protect_patterns import WILDCARD, readings
from cowfs.tree.nodes import READ, Node, Tree

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC


def _fixed_beginning(line: str) -> bytes:
    """What every path that the line matches begins with."""
    is_anchored = "/" in line.rstrip("/ ")
    return os.fsencode(WILDCARD.split(line.lstrip("/").rstrip("/ "))[0]) if is_anchored else b""


def named_path(line: str) -> bytes:
    """The line read as a path from the top of the workspace, up to its first name with `*` or `?`."""
    names = line.strip("/").split("/")
    count = next((index for index, name in enumerate(names) if "*" in name or "?" in name), len(names))
    return os.fsencode("/".join(names[:count]))


class Protection:
    """The protected paths of one turn. Callers hold the gate's lock."""

    def __init__(self, tree: Tree, roots: Roots, patterns: Sequence[str]) -> None:
        self._tree = tree
        self._roots = roots
        lines = [line for line in map(roots.pattern, patterns) if line]
        self._matches = matcher([reading for line in lines for reading in readings(line)])
        lines = [line for line in lines if not line.startswith("!")]
        self._beginnings = [_fixed_beginning(line) for line in lines]
        self._aliases: set[tuple[bytes, bytes]] = set()  # a real path, and a way to it through symlinks
        self._symlinks: set[bytes] = set()  # repointing one of these would change what a protected path holds
        self._hard_linked: dict[Node, dict[tuple[int, int], bytes]] = {}  # by root, then by device and inode
        self._searching = threading.Lock()
        for path in filter(None, map(named_path, lines)):
            self._follow(path)
        for node in [node for node in tree.nodes.values() if node.kind == S_IFLNK]:
            self.note_symlink(node)

    def note_symlink(self, node: Node) -> None:
        """Protects the target of a protected symlink.

        The kernel reads every symlink before following it, so no search for them is needed.
        """
        for path in [self._tree.path(*name) for name in self._tree.names(node)]:
            leads_into = any(each.startswith(path + b"/") for each in self._beginnings)
            if leads_into or self.covers(path, False) or self.covers(path, True):
                self._follow(path)

    def _follow(self, path: bytes) -> None:
        target, links = symlinks.resolve(self._tree, self._roots, path)
        # Replace the sets rather than change them, because a search outside the lock may be reading them.
        self._symlinks = {*self._symlinks, *links}
        if links and target is not None:
            self._aliases = {*self._aliases, (target, path)}

    def covers(self, path: bytes, is_directory: bool) -> bool:
        ways = [path]
        for target, way in self._aliases:
            if not target or (path + b"/").startswith(target + b"/"):
                ways.append(os.path.join(way, path[len(target) :].lstrip(b"/")).rstrip(b"/"))
        return path in self._symlinks or any(
            self._matches(os.fsdecode(way + b"/" if is_directory else way)) for way in ways
        )

    def leaves_alone(self, directory: bytes) -> bool:
        """Whether no name at or below the directory can be protected, including those not yet made."""
        return not self._may_reach_into(directory) and not self.covers(directory, True)

    def _may_reach_into(self, directory: bytes) -> bool:
        inside = directory + b"/" if directory else b""
        beginnings = (*self._beginnings, *(target for target, _ in self._aliases), *self._symlinks)
        return any(inside.startswith(each) or each.startswith(inside) for each in beginnings)

    def _beneath(
        self, parent: int, name: str, paths: Sequence[bytes], attached_roots: Mapping[bytes, int]
    ) -> Iterator[tuple[bytes, os.DirEntry[str] | None]]:
        """Yields the entries below a directory that would be protected if it were at any of `paths`. It needs
        no lock.

        A directory that cannot be read is yielded with None. `attached_roots` has a descriptor for each
        directory that must not be opened by name, because the name may lead into the mount.
        """
        if not any(map(self._may_reach_into, paths)):
            return
        if paths[0] in attached_roots:
            parent, name = attached_roots[paths[0]], "."
        try:
            fd = os.open(name, _DIRECTORY, dir_fd=parent)
        except (FileNotFoundError, NotADirectoryError):
            return
        except PermissionError:
            yield paths[0], None
            return
        try:
            for entry in list(os.scandir(fd)):
                inner = [os.path.join(path, os.fsencode(entry.name)) for path in paths]
                is_directory = inner[0] in attached_roots or entry.is_dir(follow_symlinks=False)
                yield from ((path, entry) for path in inner if self.covers(path, is_directory))
                if is_directory:
                    yield from self._beneath(fd, entry.name, inner, attached_roots)
        finally:
            os.close(fd)

    def _attached_roots(self) -> dict[bytes, int]:
        """These descriptors stay open for as long as the tree does."""
        return {self._tree.path(node): self._tree.fd(node, READ) for node in self._tree.attached}

    def moved_with(self, directory: Node, destination: bytes) -> bytes | None:
        """A protected path that the directory's move would take away, or make."""
        paths = [self._tree.path(directory), destination]
        found = self._beneath(self._tree.fd(directory, READ), ".", paths, self._attached_roots())
        return next((path for path, _ in found), None)

    def other_name(self, node: Node, info: os.stat_result) -> bytes | None:
        """A protected name of a hard-linked file.

        Finding one takes a search of the protected paths. That runs once per turn and outside the lock, so
        only this write waits.
        """
        tree = self._tree
        for top in (tree.root, *(each for each in tree.ancestry(node) if each in tree.attached)):
            if top not in self._hard_linked:
                raise Deferred(
                    partial(self._search, top, tree.fd(top, READ), tree.path(top), self._attached_roots())
                )
            if path := self._hard_linked[top].get((info.st_dev, info.st_ino)):
                return path
        return None

    def _search(self, top: Node, fd: int, path: bytes, attached_roots: Mapping[bytes, int]) -> None:
        with self._searching:
            if top in self._hard_linked:
                return
            found = {}
            for inner, entry in self._beneath(fd, ".", [path], attached_roots):
                with contextlib.suppress(OSError):
                    info = (
                        entry.stat(follow_symlinks=False) if entry and inner not in attached_roots else None
                    )
                    if info and info.st_nlink > 1:
                        found[info.st_dev, info.st_ino] = inner
            self._hard_linked[top] = found
