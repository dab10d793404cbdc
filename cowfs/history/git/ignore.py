"""Decides which paths git ignores now.

Git itself is never run: it would call back into the mount, and could run programs that the repository's
configuration names.
"""

import codecs
import io
import os
from contextlib import suppress
from functools import cache, cached_property
from stat import S_IFDIR, S_IFLNK, S_IFMT, S_IFREG
from typing import TYPE_CHECKING, NamedTuple

from cowfs.history.live import Live
from cowfs.linux import mounts, served_user
from cowfs.locate import FILESYSTEM_TYPE
from cowfs.store.chunks import Unavailable
from cowfs.store.records import block_count
from cowfs.tree.nodes import Node

if TYPE_CHECKING:
    from dulwich.ignore import Pattern

_LARGEST = 256 << 20
_MOST_SYMLINKS = 40


class _Resolved(NamedTuple):
    path: bytes  # with no symlink in it
    kind: int
    node: Node | None  # None outside every root


@served_user.users_rights()
def _link_outside(path: bytes) -> bytes:
    return os.readlink(path)


class _Disk:
    """Reads files by absolute path.

    Paths inside a root are read from the real directory, because the daemon would deadlock if it went through
    its own mount.
    """

    def __init__(self, live: Live, workspace: bytes) -> None:
        self._live = live
        root = live.tree.root
        attached_roots = {
            name: node for name, node in (root.attached_roots or {}).items() if name.startswith(b"..")
        }
        self._roots = {
            os.path.normpath(workspace + b"/" + name): node for name, node in attached_roots.items()
        }
        self._roots[workspace] = root
        self._cowfs_mounts = {
            os.fsencode(each.path) for each in mounts.table() if each.type == FILESYSTEM_TYPE
        }

    def _find(self, path: bytes) -> _Resolved | None:
        """Resolves the path one name at a time, following symlinks."""
        ancestors = [_Resolved(b"", S_IFDIR, None)]
        waiting, followed = path.split(b"/")[::-1], 0
        while waiting:
            name = waiting.pop()
            if name in (b"", b".", b".."):
                del ancestors[max(1, len(ancestors) - (name == b"..")) :]
            elif (resolved := self._child(ancestors[-1], name)) is None or followed > _MOST_SYMLINKS:
                return None
            elif resolved.kind == S_IFLNK:
                target = (
                    self._live.meta(resolved.node).target if resolved.node else _link_outside(resolved.path)
                )
                del ancestors[1 if target.startswith(b"/") else len(ancestors) :]
                waiting += target.split(b"/")[::-1]
                followed += 1
            else:
                ancestors.append(resolved)
        return ancestors[-1]

    def _child(self, parent: _Resolved, name: bytes) -> _Resolved | None:
        path = parent.path + b"/" + name
        if root := self._roots.get(path):
            return _Resolved(path, S_IFDIR, root)
        if parent.kind != S_IFDIR or path in self._cowfs_mounts:
            return None
        if parent.node is None:
            with served_user.users_rights():
                return _Resolved(path, S_IFMT(os.lstat(path).st_mode), None)
        entry = self._live.child(parent.node, name)
        return _Resolved(path, entry.node.kind, entry.node) if entry else None

    def real_path(self, path: bytes) -> bytes:
        with suppress(OSError, ValueError):
            if resolved := self._find(path):
                return resolved.path
        return path

    def size(self, path: bytes) -> int | None:
        with suppress(OSError, ValueError):
            if (found := self._find(path)) and found.kind == S_IFREG:
                if found.node:
                    return self._live.stat(found.node).st_size
                with served_user.users_rights():
                    return os.stat(found.path).st_size
        return None

    def listing(self, path: bytes) -> list[bytes]:
        with suppress(OSError, ValueError):
            if (found := self._find(path)) and found.kind == S_IFDIR:
                if found.node:
                    return self._live.listing(found.node)
                with served_user.users_rights():
                    return os.listdir(found.path)
        return []

    def read(self, path: bytes) -> bytes | None:
        with suppress(OSError, ValueError, Unavailable):
            resolved = self._find(path)
            if resolved and resolved.kind == S_IFREG and resolved.node:
                meta = self._live.meta(resolved.node)
                blocks = range(block_count(min(meta.size, _LARGEST)))
                return b"".join(self._live.read(resolved.node, number, meta) for number in blocks)
            if resolved and resolved.kind == S_IFREG:
                with served_user.users_rights(), open(resolved.path, "rb") as file:
                    return file.read(_LARGEST)
        return None


class _GitFilesOnDisk:
    """A git directory as `GitFiles`. It reads files whole, which suits all but packs."""

    def __init__(self, disk: _Disk, directory: bytes) -> None:
        self._disk, self._directory = disk, directory
        self._read = cache(disk.read)

    def read(self, path: bytes, offset: int = 0, length: int | None = None) -> bytes | None:
        data = self._read(self._directory + b"/" + path)
        return data and data[offset : None if length is None else offset + length]

    def size(self, path: bytes) -> int | None:
        return self._disk.size(self._directory + b"/" + path)

    def listing(self, path: bytes) -> list[bytes]:
        return self._disk.listing(self._directory + b"/" + path)


class Repository:
    """A work tree and its git directory, by absolute paths. Either may lie outside the workspace."""

    def __init__(self, disk: _Disk, top: bytes, directory: bytes) -> None:
        self._disk, self.top, self.directory = disk, top, directory
        self.common = os.path.join(directory, (disk.read(directory + b"/commondir") or b"").strip())

    def read(self, name: bytes) -> bytes | None:
        """Reads a file of this work tree's own git directory, such as its index."""
        return self._disk.read(self.directory + b"/" + name)

    def shared_files(self) -> _GitFilesOnDisk:
        """The directory that all work trees share, which has the objects."""
        return _GitFilesOnDisk(self._disk, self.common)

    def branch(self) -> bytes | None:
        from cowfs.git.refs import Refs, target_of

        ref = target_of(Refs(_GitFilesOnDisk(self._disk, self.directory)).get(b"HEAD"))
        return ref and ref.removeprefix(b"refs/heads/")

    def tracks(self, path: bytes) -> bool:
        return path[len(self.top) + 1 :] in self._tracked

    @cached_property
    def _tracked(self) -> set[bytes]:
        """The paths in the index, and the directories above them."""
        from cowfs.git.index import staged_paths

        found: set[bytes] = set()
        for path in staged_paths(self.read(b"index") or b"", self.read):
            while path and path not in found:
                found.add(path)
                path = path.rpartition(b"/")[0]
        return found


class _Directory(NamedTuple):
    # Highest precedence first. Each rule comes with the directory that its pattern is relative to.
    rules: tuple[tuple[bytes, "Pattern"], ...]
    repository: Repository | None
    is_excluded: bool


class Ignores:
    """Applies the rules of gitignore(5). A tracked file is never ignored, and `.git` always is."""

    def __init__(self, live: Live, workspace: str) -> None:
        self._workspace = os.fsencode(workspace)
        self._disk = _Disk(live, self._workspace)
        self._directories = {b"": _Directory((), None, False)}

    def matches(self, path: bytes, is_directory: bool = False) -> bool:
        if b".git" in path.split(b"/"):
            return True
        absolute = os.path.normpath(self._workspace + b"/" + path)
        above = self._directory(absolute.rpartition(b"/")[0])
        if absolute == self._workspace or not self._excludes(above, absolute, is_directory):
            return False
        return not (above.repository and above.repository.tracks(absolute))

    def tracks(self, path: bytes) -> bool:
        """Whether git's index lists the path, or a file below it."""
        absolute = os.path.normpath(self._workspace + b"/" + path)
        repository = self.repository_of(path)
        return bool(repository and repository.tracks(absolute))

    def repository_of(self, path: bytes) -> Repository | None:
        absolute = os.path.normpath(self._workspace + b"/" + path)
        return self._directory(absolute.rpartition(b"/")[0]).repository

    def root_of(self, path: bytes) -> bytes | None:
        """The outermost ignored directory that holds `path`."""
        names = path.split(b"/")
        tops = (b"/".join(names[:depth]) for depth in range(1, len(names)))
        return next((top for top in tops if self.matches(top, True)), None)

    @staticmethod
    def _excludes(above: _Directory, path: bytes, is_directory: bool) -> bool:
        return above.is_excluded or next(
            (
                rule.is_exclude
                for top, rule in above.rules
                if rule.matches(path[len(top) + 1 :], is_directory)
            ),
            False,
        )

    def _directory(self, path: bytes) -> _Directory:
        if path not in self._directories:
            self._directories[path] = self._enter(self._directory(path.rpartition(b"/")[0]), path)
        return self._directories[path]

    def _enter(self, above: _Directory, path: bytes) -> _Directory:
        is_inside = path.startswith(self._workspace + b"/")
        rules, repository = above.rules, above.repository
        # If an outer repository ignores the whole workspace, as a repository of dotfiles does, its rules do
        # not apply inside the workspace.
        if self._excludes(above, path, True):
            if is_inside:
                return _Directory((), repository, True)
            rules, repository = (), None
        if found := self._repository_at(path):
            files = [found.common + b"/info/exclude", self._excludes_file(found)]
            rules, repository = tuple(rule for file in files for rule in self._rules(path, file)), found
        if repository or is_inside or path == self._workspace:
            rules = (*self._rules(path, path + b"/.gitignore"), *rules)
        return _Directory(rules, repository, False)

    def _repository_at(self, path: bytes) -> Repository | None:
        directory = path + b"/.git"
        if (link := self._disk.read(directory)) and link.startswith(b"gitdir:"):
            directory = os.path.join(path, link.removeprefix(b"gitdir:").strip())
        return Repository(self._disk, path, directory) if self._disk.read(directory + b"/HEAD") else None

    def _excludes_file(self, repository: Repository) -> bytes:
        """The file that `core.excludesFile` names, or its default."""
        from cowfs.git.config import IncludeContext, read_settings

        home = os.environb.get(b"XDG_CONFIG_HOME") or os.path.expanduser(b"~/.config")
        files = [home + b"/git/config", os.path.expanduser(b"~/.gitconfig"), repository.common + b"/config"]
        directories = [repository.directory, self._disk.real_path(repository.directory)]
        settings = read_settings(files, self._disk.read, IncludeContext(directories, repository.branch()))
        for setting in reversed(settings):
            if setting[:3] == (b"core", b"", b"excludesfile"):
                return os.path.join(repository.top, os.path.expanduser(setting.value))
        return home + b"/git/ignore"

    def _rules(self, top: bytes, file: bytes) -> list[tuple[bytes, "Pattern"]]:
        text = self._disk.read(file)
        if not text:
            return []
        from dulwich.ignore import IgnoreFilter, read_ignore_patterns

        lines = read_ignore_patterns(io.BytesIO(text.removeprefix(codecs.BOM_UTF8)))
        return [(top, rule) for rule in reversed(IgnoreFilter(lines).patterns)]
