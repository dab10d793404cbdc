"""Further roots: directories outside the workspace that share its history, as with `--also`.

Each is a child of the workspace's root node, and its name is its relative path, such as `../lib`. Paths,
identities and restores therefore need no special case for them. The kernel reaches one under a hidden name in
the mount, which is then bind-mounted over the real directory.
"""

import contextlib
import errno
import fcntl
import os
import shlex
import threading
from collections.abc import Callable, Iterable
from stat import S_IFDIR, S_ISDIR

import msgspec

from cowfs.errors import CowfsError
from cowfs.linux import filesystems, mounts
from cowfs.linux.served_user import refusal as root_refusal
from cowfs.linux.served_user import user as user_served
from cowfs.locate import HIDDEN_ROOT_PREFIX, find_mount, is_within
from cowfs.store import location
from cowfs.store.records import Decoder, encode
from cowfs.store.store import Store
from cowfs.tree.nodes import READ, Node, Tree

MOST_ROOTS = 64
_KEY, _SERVED_KEY = b"!roots", b"!served"
_PLACEHOLDER_IDS = 2**62
_NOT_FILES = ("/proc", "/sys", "/dev/pts")


class Root(msgspec.Struct, array_like=True):
    """The stored record of a further root. `name` is its path relative to the workspace."""

    name: bytes
    path: bytes
    identity: tuple[int, int]


class Served(msgspec.Struct, array_like=True):
    """Which further roots the mount serves.

    It is stored so that a daemon that takes over can serve the same.
    """

    shown: list[bytes] = []  # absolute, as is `covered`
    covered: list[bytes] = []
    own_trees: set[bytes] = set()  # cowfs's own files, which nothing may change
    on_the_way: set[bytes] = set()  # the directories and symlinks that lead to those


_decode, _decode_served = Decoder(list[Root]), Decoder(Served)


def _refusal(path: str, cause: str, hint: str) -> CowfsError:
    return CowfsError("bad_setting", f"cannot record {path} too: {cause}", hint)


def _open(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY)


def _is_listable(fd: int) -> bool:
    return S_ISDIR(os.fstat(fd).st_mode) and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH


class Roots:
    """The further roots of one workspace.

    Methods take the gate's lock themselves, so as not to hold it while opening a directory.
    """

    def __init__(
        self,
        workspace: str,
        store: Store,
        tree: Tree,
        lock: threading.Lock,
        revoke_leases: Callable[[], None],
    ) -> None:
        self._revoke_leases = revoke_leases
        self.workspace = workspace
        self._store = store
        self._tree = tree
        self._lock = lock
        # Resolved now, because later the path may lead through cowfs's own mount.
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._known: dict[bytes, Root] = {}
        self._nodes: dict[str, Node] = {}  # of those that are open, by absolute path
        self.shown: dict[str, bytes] = {}  # the hidden name of each directory that the mount serves
        self.extra_mounts: set[str] = set()  # those of them that have a mount of their own
        self.served = Served()
        self.placeholders: set[Node] = set()
        self.immovable: set[Node] = set()  # directories that have an attached root at or below them

    def paths(self) -> dict[bytes, str]:
        """Each open root's absolute path, by its name in history."""
        return {node.name: path for path, node in self._nodes.items()}

    def is_any_unserved(self) -> bool:
        """Whether the history has a root that this mount has not been asked to serve."""
        return any(not any(is_within(path, top) for top in self.shown) for path in self._nodes)

    def missing(self) -> dict[bytes, str]:
        """The same for roots that have history, but are gone or have been replaced."""
        present = self.paths()
        return {name: os.fsdecode(root.path) for name, root in self._known.items() if name not in present}

    def name_above(self, path: bytes) -> bytes:
        """The root that a path of history lies in, open or not; b"" for the workspace."""
        return max(
            (name for name in self._known if (path + b"/").startswith(name + b"/")), key=len, default=b""
        )

    def relative(self, path: str) -> bytes | None:
        """An absolute path as history spells it; None where it lies in no root."""
        tops = {**{path: name for name, path in self.missing().items()}, self.workspace: b""}
        tops |= {top: node.name for top, node in self._nodes.items()}
        top = max((top for top in tops if is_within(path, top)), key=len, default=None)
        if top is None:
            return None
        return os.path.join(tops[top], os.fsencode(path[len(top) :].lstrip("/"))).rstrip(b"/")

    def pattern(self, given: str) -> str | None:
        """The gitignore line for a pattern that may be a path, as a shell completes or expands one.

        None for a path of the home directory, or one above the workspace, that lies in no root.
        """
        sign, text = ("!", given[1:]) if given.startswith("!") else ("", given)
        if text == "~" or text.startswith("~/"):
            text = self._home + text[1:]
        elif text.split("/")[0] in (".", ".."):
            text = os.path.join(self.workspace, text)
        elif not text.startswith("/"):
            return given
        path = self.relative(os.path.normpath(text))
        if path is None:
            return None if sign + text != given or is_within(text, self._home) else given
        return f"{sign}/{os.fsdecode(path)}" if path else f"{sign}/*"

    def way_to(self, directory: Node) -> tuple[str, list[bytes]] | None:
        """The path of the extra mount that shows a directory, or "" for the workspace's mount, and the names
        that lead from there to it. Call with the lock held.
        """
        tree = self._tree
        *_, top = tree.ancestry(directory)
        if top is not tree.root:
            return None
        names = tree.split(tree.path(directory))
        if not names or (root := self.paths().get(names[0])) is None:
            return "", names
        path = os.path.join(root, *map(os.fsdecode, names[1:]))
        shown = next((each for each in (*self.extra_mounts, *self.shown) if is_within(path, each)), None)
        if shown is None:
            return None
        names = list(filter(None, os.fsencode(path[len(shown) :]).split(b"/")))
        return (shown, names) if shown in self.extra_mounts else ("", [self.shown[shown], *names])

    def note_extra_mount(self, path: str) -> Node:
        """Notes that a directory which is shown has a mount of its own. Call with the lock held."""
        assert self._tree.root.attached_roots is not None
        self.extra_mounts.add(path)
        return self._tree.root.attached_roots[self.shown[path]]

    def resume(self, descriptors: Iterable[int]) -> None:
        """Reopens the roots in a daemon that takes over a mount.

        Their paths may lead into that mount, so it uses the previous daemon's descriptors.
        """
        known = self._load()
        by_inode = {
            filesystems.lasting_inode_number(fd): fd for fd in descriptors if known and _is_listable(fd)
        }
        for root in known:
            fd = by_inode.get(root.identity[0])
            if fd is not None and location.identity_of(fd) == root.identity:
                self._attach(root.name, os.readlink(f"/proc/self/fd/{fd}"), os.dup(fd))
        self._join()
        if saved := self._store.tables.get(_SERVED_KEY):
            self.served = _decode_served(saved)
        self.cover(map(os.fsdecode, self.served.covered))
        by_path = {os.readlink(f"/proc/self/fd/{fd}"): fd for fd in by_inode.values()}
        for path in sorted(map(os.fsdecode, self.served.shown)):
            if any(is_within(path, top) for top in self._nodes):
                with contextlib.suppress(CowfsError):
                    if path not in self._nodes and path in by_path:
                        self._enter_by_descriptor(path, os.dup(by_path[path]))
                    self.show(path)

    def _enter_by_descriptor(self, path: str, fd: int) -> None:
        """Makes the node for a directory inside a root from its descriptor.

        It may be mounted over, and so cannot be looked up.
        """
        above, name = os.path.split(path)
        with self._lock:
            if parent := self._directory_at(above):
                node = self._tree.enter(parent, os.fsencode(name), os.fstat(fd))
                self._tree.keep(node, fd, READ)
                self._tree.keep_open_for_mounting(node)

    def keep_for_cowfs(self, covered: list[str], trees: Iterable[str], on_the_way: Iterable[str]) -> None:
        """Keeps cowfs's own files, and the paths that lead to them, from being changed through a further
        root. An undo will need them.
        """
        served = self.served
        self.cover(covered)
        with self._lock:
            served.shown = [os.fsencode(path) for path in self.shown]
            served.covered = sorted({*served.covered, *map(os.fsencode, covered)})
            for paths, kept in (trees, served.own_trees), (on_the_way, served.on_the_way):
                kept.update(path for path in map(self.relative, paths) if path and path.startswith(b".."))
            self._revoke_leases()
            self._store.tables.commit({_SERVED_KEY: encode(served)})

    def _load(self) -> list[Root]:
        saved = self._store.tables.get(_KEY)
        with contextlib.suppress(CowfsError):
            self._known = {root.name: root for root in _decode(saved)} if saved else {}
        return list(self._known.values())

    def reopen(self) -> None:
        """Opens the roots that history knows, so that a restore reaches them with or without `--also`.

        A directory must have the recorded identity, not just the path. Otherwise an imported history could
        change files outside the workspace.
        """
        if self._store.tables.get(_SERVED_KEY):
            self._store.tables.stage(_SERVED_KEY, None)
        for root in self._load():
            if user_served():
                break  # A root daemon never leaves the workspace on a user's behalf.
            moved_along = os.path.normpath(os.path.join(self.workspace, os.fsdecode(root.name)))
            for path in (moved_along, os.fsdecode(root.path)):
                with contextlib.suppress(OSError, CowfsError):
                    fd = _open(path)
                    if location.identity_of(fd) == root.identity and not is_within(path, self.workspace):
                        self._attach(root.name, path, fd)
                        break
                    os.close(fd)
        self._join()

    def show(self, path: str) -> None:
        """Serves the directory at this real path, which becomes a root unless it lies in one."""
        if path in self.shown or is_within(path, self.workspace):
            return
        if not any(is_within(path, top) for top in self._nodes):
            self._add(path)
        with self._lock:
            node = self._directory_at(path)
            if node is None or node in self.placeholders:
                raise _refusal(path, "it is no directory that cowfs may record", "leave it out of `--also`")
            name = self.shown[path] = os.fsencode(HIDDEN_ROOT_PREFIX + location.short_hash(path))
            self._tree.attach_root(node, self._tree.root, name)
            self._tree.keep_open_for_mounting(node)
            self._anchor(node)

    def cover(self, paths: Iterable[str]) -> None:
        """Puts an empty directory in the place of each of these that lies in a further root.

        The daemon must not look at its own mount, where it would wait for itself, nor serve its own store.
        """
        with self._lock:
            for path in sorted(paths):
                above, name = os.path.split(path)
                parent = self._directory_at(above)
                if (
                    parent
                    and parent not in self.placeholders
                    and os.fsencode(name) not in (parent.attached_roots or ())
                ):
                    node_id = _PLACEHOLDER_IDS + (int(location.short_hash(path), 16) >> 4)
                    fd = _open(self._store.empty_directory)
                    node = self._tree.adopt(node_id, fd, parent, os.fsencode(name))
                    node.watch = 1  # Nothing will change in it.
                    self.placeholders.add(node)
                    self._anchor(node)

    def _add(self, path: str) -> None:
        self._require_recordable(path)
        # Each directory between a root and the workspace is a root too, so that every path is the shortest.
        between = [path]
        while is_within(self.workspace, between[-1]) and between[-1] != os.path.dirname(self.workspace):
            below = os.path.relpath(self.workspace, between[-1]).split("/")[0]
            between.append(os.path.join(between[-1], below))
        try:
            for top in reversed(between):
                if top not in self._nodes:
                    self._attach(os.fsencode(os.path.relpath(top, self.workspace)), top, _open(top))
        except OSError as error:
            hint = "give `--also` a directory that you can list"
            if error.errno == errno.ENOTCONN:
                hint = f"a dead mount hides it: `umount -l {shlex.quote(path)}`"
            raise _refusal(path, error.strerror or "", hint) from None
        finally:
            self._join()
        with self._lock:
            for top, node in self._nodes.items():
                self._known[node.name] = Root(node.name, os.fsencode(top), location.identity_of(node.fd))
            self._store.tables.commit({_KEY: encode(list(self._known.values()))})

    def _require_recordable(self, path: str) -> None:
        if user_served():
            raise root_refusal("`--also`")
        store = self._store.directory
        if path == "/" or any(is_within(path, top) for top in _NOT_FILES):
            raise _refusal(path, "it holds the kernel's own files", "give `--also` a directory of yours")
        if len(self._known) >= MOST_ROOTS:
            cause = f"this history has {MOST_ROOTS} further roots already"
            raise _refusal(path, cause, "give `--also` a directory that holds several of them")
        if other := find_mount(path):
            hint = f"`cowfs unmount {shlex.quote(other.workspace)}` first, or leave it to its own history"
            raise _refusal(path, f"cowfs is mounted over {other.workspace} already", hint)
        if not is_within(store, path) and mounts.overlap(path, store):
            raise _refusal(path, f"it is a part of the store {store}", "leave it out of `--also`")

    def _attach(self, name: bytes, path: str, fd: int) -> None:
        tree = self._tree
        with self._lock:
            node_id = tree.id_of(os.fstat(fd))
            if node_id in tree.nodes:
                os.close(fd)
                raise _refusal(path, "it is recorded already, under another path", "leave it out of `--also`")
            self._nodes[path] = tree.adopt(node_id, fd, tree.root, name)
            self._anchor(self._nodes[path])

    def _join(self) -> None:
        """Attaches each root inside any root that contains it, so that both paths lead to one node."""
        with self._lock:
            for path, node in sorted(self._nodes.items()):
                above, name = os.path.split(path)
                if parent := self._directory_at(above):
                    self._tree.attach_root(node, parent, os.fsencode(name))
                    self._anchor(parent)
        self.cover([self.workspace, self._store.directory])

    def _directory_at(self, path: str) -> Node | None:
        """The node at an absolute path, or None outside the further roots.

        A path below a placeholder gives the placeholder.
        """
        top = max((top for top in self._nodes if is_within(path, top)), key=len, default=None)
        if top is None:
            return None
        node = self._nodes[top]
        for name in filter(None, os.fsencode(path[len(top) :]).split(b"/")):
            if node not in self.placeholders:
                try:
                    node, _ = self._tree.lookup(node, name)
                except OSError:
                    return None
        return node if node.kind == S_IFDIR else None

    def _anchor(self, node: Node) -> None:
        """Keeps a node and its ancestors in the tree, and forbids moving them."""
        self._revoke_leases()
        node.attached_roots = node.attached_roots or {}
        for each in self._tree.ancestry(node):
            if each not in self.immovable and each is not self._tree.root:
                self.immovable.add(each)
                # A daemon that takes over cannot tell whether the kernel knows this node, so assume that it
                # does.
                each.lookups += 1
