"""Writes a past state into a directory of its own."""

import base64
import errno
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse, groupby
from pathlib import Path
from stat import S_IMODE, S_ISDIR, S_ISGID, S_ISLNK, S_ISREG, S_ISUID

from cowfs.errors import CowfsError
from cowfs.past import environments
from cowfs.past.state import PastFile, PastState, read_xattrs
from cowfs.protocol import past_results

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_SOURCE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PATH_MAX = 4096
_FICLONE = 0x40049409
_ASKED_AT = 1000
_READ_BYTES = 4 << 20


def checkout(
    client: past_results.Service,
    ref: int | str,
    directory: str,
    after: bool = False,
    further_roots: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> past_results.Checkout:
    _require_empty(directory)
    with PastState.of(client, ref, after) as state:
        roots = state.description["roots"] if further_roots else state.description["roots"][:1]
        top = os.path.commonpath([root["path"] for root in roots])
        places = {os.path.relpath(root["path"], top): os.fsencode(root["name"]) for root in roots}
        tops = {entry.path: entry for entry in state.ask(list(places.values()))}
        ours, above = _own_changes(state, directory)
        writer = _Writer(state, ours, on_progress or (lambda done, total: None))
        try:
            for place, name in sorted(places.items(), key=lambda each: (each[0] == ".", -len(each[0]))):
                writer.write(tops[name], os.path.normpath(os.path.join(directory, place)))
        except OSError as error:
            raise CowfsError(
                "unavailable",
                f"cannot write {os.path.join(directory, os.fsdecode(writer.at))}: {error.strerror}",
                f"{directory} is incomplete: remove it, and check out where there is room and permission",
            ) from None
        gaps = [gap for gap in state.problems() if further_roots or gap["path"].partition("/")[0] != ".."]
        gaps = [gap for gap in gaps if gap["path"] != above]
        copy = os.path.normpath(os.path.join(directory, os.path.relpath(roots[0]["path"], top)))
        found = [
            path for path in writer.environments if environments.leads_to(Path(copy, path), roots[0]["path"])
        ]
        return {
            "outcome": "partial" if gaps else "done",
            "state": state.description["title"],
            "directory": copy,
            "files": writer.count,
            "gaps": gaps,
            "environments": sorted(found),
        }


def _own_changes(state: PastState, directory: str) -> tuple[bytes, str | None]:
    """Finds where the checkout itself changes the workspace, if `directory` is inside it.

    Returns the first directory that the checkout creates or fills, and its parent if that still matches the
    state. While the workspace is unmounted nothing records these changes, so they would be reported as gaps.
    """
    first = os.path.realpath(directory)
    while not os.path.exists(os.path.dirname(first)):
        first = os.path.dirname(first)
    ours = os.fsencode(os.path.relpath(first, state.description["roots"][0]["path"]))
    above = [] if ours.partition(b"/")[0] in (b".", b"..") else state.ask([ours.rpartition(b"/")[0]])
    return ours, next((os.fsdecode(entry.path) or "." for entry in above if not entry.doubt), None)


def _require_empty(directory: str) -> None:
    hint = "name a new or empty directory; `cowfs restore` is what changes the workspace itself"
    try:
        if os.listdir(directory):
            raise CowfsError("not_empty", f"{directory} is not empty, so nothing was written", hint)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise CowfsError("not_empty", f"cannot check out into {directory}: {error.strerror}", hint) from None


class _Writer:
    """Copies settled files directly from the real directory, and asks the daemon for the rest in batches."""

    def __init__(self, state: PastState, ours: bytes, progress: Callable[[int, int], None]) -> None:
        self._state, self._ours, self._progress = state, ours, progress
        self.count = 0
        self.environments: list[str] = []  # the virtual environments written
        self.at = b""
        self._owner = (os.geteuid(), os.getegid())
        self._clones = True

    def write(self, root: PastFile, target: str) -> None:
        os.makedirs(target, exist_ok=True)
        self._lead = len(root.path) + bool(root.path)
        self._first_names: dict[tuple[int, int, int], bytes] = {}
        self._links: list[PastFile] = []
        self._unread: list[PastFile] = []
        self._unlisted = [root]
        self._unfinished: list[PastFile] = []  # directories whose attributes are set last; parents come first
        self._top = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._own = os.fstat(self._top)
            self._walk()
            self._link()
            for directory in reversed(self._unfinished):
                with self._opened(directory.path) as fd:
                    self._finish(directory, fd, directory.xattrs or {})
        finally:
            os.close(self._top)

    def _walk(self) -> None:
        unsure: list[bytes] = []
        while self._unlisted or unsure:
            if self._unlisted and len(unsure) < _ASKED_AT:
                unsure += self._fill(self._unlisted.pop())
            else:
                for above, entries in groupby(self._state.ask(unsure), lambda e: e.path.rpartition(b"/")[0]):
                    with self._opened(above) as target:
                        self._write_all(filterfalse(self._is_ours, entries), target, None)
                unsure = []
            if len(self._unread) >= _ASKED_AT:
                self._write_from_the_daemon()
        self._write_from_the_daemon()

    def _is_ours(self, entry: PastFile) -> bool:
        return entry.path == self._ours and bool(entry.doubt)

    def _open(self, path: bytes) -> int:
        self.at = path
        return _open_directory(path[self._lead :] or b".", self._top)

    @contextmanager
    def _opened(self, path: bytes) -> Iterator[int]:
        fd = self._open(path)
        try:
            yield fd
        finally:
            os.close(fd)

    def _fill(self, directory: PastFile) -> list[bytes]:
        """Writes the directory's settled children, and returns the paths to ask the daemon about."""
        target = self._open(directory.path)
        source = self._state.open_live(directory)
        try:
            settled, unsure = self._state.listing_from(directory, source)
            if directory.doubt:
                self._state.note(directory.path, directory.doubt)
            waiting = len(self._unread) + len(self._links)
            self._write_all(settled, target, source)
            is_full = not unsure and waiting == len(self._unread) + len(self._links)
            if is_full and self._can_finish_early(directory):
                self.at = directory.path
                self._finish(directory, target, {})
            else:
                self._unfinished.append(directory)
            return unsure
        finally:
            os.close(target)
            if source is not None:
                os.close(source)

    def _can_finish_early(self, directory: PastFile) -> bool:
        """Whether the directory can get its final owner and mode now.

        It must still let this process in, and must not let another user replace an entry with a symlink.
        """
        info = directory.info
        return info.st_mode & 0o722 == 0o700 and info.st_uid == self._owner[0] and not directory.xattrs

    def _write_all(self, entries: Iterable[PastFile], target: int, source: int | None) -> None:
        for entry in entries:
            self.at = entry.path
            self._write_one(entry, target, entry.path.rpartition(b"/")[2], source)
        self._progress(self.count, 0)

    def _write_one(self, entry: PastFile, target: int, name: bytes, source: int | None) -> None:
        info = entry.info
        if S_ISDIR(info.st_mode):
            try:
                os.mkdir(name, 0o700, dir_fd=target)
            except FileExistsError:
                return  # a root inside this one has been written there
            self._unlisted.append(entry)
            return
        if entry.doubt:
            self._state.note(entry.path, entry.doubt)
        if entry.is_lost:
            return
        self.count += 1
        if name == environments.MARKER:
            self.environments.append(os.fsdecode(os.path.dirname(entry.path)) or ".")
        if info.st_nlink > 1 and self._first_names.setdefault(entry.identity, entry.path) != entry.path:
            self._links.append(entry)
        elif not S_ISREG(info.st_mode):
            self._make_special(entry, target, name)
        elif not self._copy(entry, target, name, source):
            self._unread.append(entry)

    def _copy(self, entry: PastFile, target: int, name: bytes, source: int | None) -> bool:
        """Copies a file from the real directory. Returns False, leaving nothing, if it has changed there."""
        try:
            read = self._state.open_live(entry) if source is None else os.open(name, _SOURCE, dir_fd=source)
        except OSError:
            read = None
        if read is None:
            return False
        try:
            written = os.open(name, _CREATE, 0o600, dir_fd=target)
            try:
                is_whole = self._copy_bytes(read, written, entry)
                xattrs = read_xattrs(read) if entry.xattrs is None else entry.xattrs
                if is_whole and self._state.is_unchanged(entry, read):
                    self._finish(entry, written, xattrs)
                    return True
            finally:
                os.close(written)
        finally:
            os.close(read)
        os.unlink(name, dir_fd=target)
        return False

    def _copy_bytes(self, read: int, written: int, entry: PastFile) -> bool:
        size = entry.info.st_size
        if size and self._clones:
            with suppress(OSError):
                fcntl.ioctl(written, _FICLONE, read)
                return True
            self._clones = False
        is_sparse = entry.info.st_blocks * 512 < size
        for offset, end in _data_extents(read, size) if is_sparse else ((0, size),):
            if is_sparse:
                os.lseek(written, offset, os.SEEK_SET)
            while offset < end:
                if not (count := os.sendfile(written, read, offset, end - offset)):
                    return False
                offset += count
        if is_sparse:
            os.ftruncate(written, size)
        return True

    def _write_from_the_daemon(self) -> None:
        waiting, self._unread, offset = self._unread, [], 0
        while waiting:
            pieces = self._state.read([entry.path for entry in waiting[:_ASKED_AT]], offset, _READ_BYTES)
            for entry, piece in zip(waiting, pieces, strict=False):
                self._write_piece(entry, piece)
            offset = 0 if pieces[-1]["error"] else pieces[-1]["next"] or 0
            del waiting[: len(pieces) - bool(offset)]
            self._progress(self.count - len(waiting), 0)

    def _write_piece(self, entry: PastFile, piece: past_results.StatePiece) -> None:
        above, _, name = entry.path.rpartition(b"/")
        with self._opened(above) as target:
            self.at = entry.path
            with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=target), "wb") as file:
                for offset, data in piece["blocks"]:
                    file.seek(offset)
                    file.write(base64.b64decode(data))
                if piece["error"]:
                    self._state.note(entry.path, piece["error"])
                    self.count -= 1
                    os.unlink(name, dir_fd=target)
                elif piece["next"] is None:
                    file.truncate(entry.info.st_size)
                    self._finish(entry, file.fileno(), self._state.xattrs(entry))

    def _make_special(self, entry: PastFile, target: int, name: bytes) -> None:
        info = entry.info
        try:
            if S_ISLNK(info.st_mode):
                os.symlink(entry.target, name, dir_fd=target)
            else:
                os.mknod(name, info.st_mode, info.st_rdev, dir_fd=target)
                os.chmod(name, S_IMODE(info.st_mode), dir_fd=target)
            os.utime(name, ns=(info.st_mtime_ns,) * 2, dir_fd=target, follow_symlinks=False)
            if (info.st_uid, info.st_gid) != self._owner:
                os.chown(name, info.st_uid, info.st_gid, dir_fd=target, follow_symlinks=False)
        except PermissionError:
            self._state.note(entry.path, "only root can make it, or give it its owner")

    def _link(self) -> None:
        for entry in self._links:
            (source, first), (above, name) = (
                path.rpartition(b"/")[::2] for path in (self._first_names[entry.identity], entry.path)
            )
            with self._opened(source) as one, self._opened(above) as other:
                try:
                    os.link(first, name, src_dir_fd=one, dst_dir_fd=other, follow_symlinks=False)
                except FileNotFoundError:
                    self._state.note(entry.path, "another name of it could not be written")

    def _finish(self, entry: PastFile, fd: int, xattrs: dict[bytes, bytes]) -> None:
        """Sets the owner, extended attributes, mode and times."""
        info = entry.info
        mode = S_IMODE(info.st_mode)
        # A new file gets the group of a setgid directory. A chown drops setuid bits, so it comes first.
        if (info.st_uid, info.st_gid) != self._owner or self._own.st_mode & S_ISGID:
            try:
                os.fchown(fd, info.st_uid, info.st_gid)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EINVAL):
                    raise
                self._state.note(entry.path, f"only root can give it to {info.st_uid}:{info.st_gid}")
                mode &= ~(S_ISUID | S_ISGID)
        for key, value in xattrs.items():
            try:
                if key != b"security.selinux":
                    os.setxattr(fd, key, value)
            except OSError as error:
                self._state.note(
                    entry.path, f"its attribute {os.fsdecode(key)} is left out: {error.strerror}"
                )
        os.fchmod(fd, mode)
        os.utime(fd, ns=(info.st_mtime_ns, info.st_mtime_ns))


def _open_directory(path: bytes, start: int) -> int:
    """Opens a directory below `start`, in several calls if the path is longer than PATH_MAX."""
    if len(path) < _PATH_MAX:
        return os.open(path, _DIRECTORY, dir_fd=start)
    cut = path.index(b"/", len(path) - _PATH_MAX)
    above = _open_directory(path[:cut], start)
    try:
        return os.open(path[cut + 1 :], _DIRECTORY, dir_fd=above)
    finally:
        os.close(above)


def _data_extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a sparse file that is not a hole."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        yield start, end
