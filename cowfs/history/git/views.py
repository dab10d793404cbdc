"""Reads a git directory as it is now, and as it was before and after the work being examined."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from operator import attrgetter
from stat import S_IFDIR, S_IFREG

from cowfs.git.files import ContentsUnavailable
from cowfs.git.layout import Role, ref_of_log, role_of, split_worktree
from cowfs.git.refs import PACKED, UNKNOWN, Refs, is_id
from cowfs.history.live import LiveEntry
from cowfs.history.net_changes import Delta, Side
from cowfs.history.reader import Reader
from cowfs.history.unit_locations import ChangeSite, UnitSurvey
from cowfs.history.versions import Content, Version
from cowfs.store.chunks import Unavailable
from cowfs.store.records import BLOCK, Change, block_count, meta_of

Overlay = Mapping[bytes, Version | None]
_CACHED_BLOCKS = 256
_NEVER = 2**64


class GitDirectory:
    """One git directory, with paths relative to it. It caches its reads, so use it for one query only."""

    def __init__(self, reader: Reader, survey: UnitSurvey, site: ChangeSite) -> None:
        self.reader = reader
        self.survey = survey
        self.site = site
        self._entries: dict[bytes, LiveEntry | None] = {}
        self._versions: dict[bytes, Version] = {}
        self._contents: dict[Version, Content] = {}
        self._block = lru_cache(_CACHED_BLOCKS)(reader.versions.block)
        self.has_met_the_unknown = False
        self.why_unknown = "it was rewritten underneath the mount"

    def path(self, side: Side | None) -> bytes | None:
        """The side's path inside this git directory, or None if it lies outside."""
        if side is None or self.survey.top_of(side.place) is not self.site:
            return None
        return self.site.inner(self.survey.path(side.place))

    def sides(self, deltas: Iterable[Delta], after: bool) -> dict[bytes, Version | None]:
        """What each path that the deltas touch held before them, or after."""
        found: dict[bytes, Version | None] = {}
        for delta in deltas:
            holding, other = (delta.new, delta.old) if after else (delta.old, delta.new)
            if path := self.path(other):
                found.setdefault(path, None)
            if holding and (path := self.path(holding)):
                found[path] = holding.version
        return found

    def entry(self, path: bytes) -> LiveEntry | None:
        if path not in self._entries:
            above, _, name = path.rpartition(b"/")
            parent = (entry := self.entry(above)) and entry.node if above else self.site.node
            # Names come from files that an agent may have written.
            is_safe = parent and parent.kind == S_IFDIR and name not in (b"", b".", b"..") and 0 not in name
            self._entries[path] = self.reader.live.child(parent, name) if parent and is_safe else None
        return self._entries[path]

    def present(self, path: bytes) -> Version | None:
        if path not in self._versions and (entry := self.entry(path)):
            self._versions[path] = Version(meta_of(entry.info, None), node=entry.node)
        return self._versions.get(path)

    def listing(self, path: bytes) -> list[bytes]:
        entry = self.entry(path)
        with contextlib.suppress(OSError):
            return self.reader.live.listing(entry.node) if entry and entry.node.kind == S_IFDIR else []
        return []

    def read(self, version: Version, offset: int, length: int | None) -> bytes:
        """Raises Unavailable."""
        if version not in self._contents:
            self._contents[version] = self.reader.versions.content(version)
        content = self._contents[version]
        end = content.size if length is None else min(content.size, offset + length)
        blocks = [self._block(content, number) for number in range(offset // BLOCK, block_count(end))]
        return b"".join(blocks)[offset % BLOCK : offset % BLOCK + max(0, end - offset)]


class GitSnapshot:
    """The git directory at one moment: its present files, with the versions in `overlay` replacing them.

    `witnessed` are the paths whose versions the history recorded. Any other file that was written after
    `until` has been replaced underneath the mount, so reading it raises `ContentsUnavailable`.
    """

    def __init__(
        self,
        directory: GitDirectory,
        overlay: Overlay,
        until: int = _NEVER,
        witnessed: Collection[bytes] = (),
    ) -> None:
        self._directory = directory
        self._overlay = overlay
        self._until = until
        self._witnessed = witnessed

    def version(self, path: bytes) -> Version | None:
        return self._overlay[path] if path in self._overlay else self._directory.present(path)

    def size(self, path: bytes) -> int | None:
        version = self.version(path)
        return version.meta.size if version and version.kind == S_IFREG else None

    def read(self, path: bytes, offset: int = 0, length: int | None = None) -> bytes | None:
        version = self.version(path)
        if version is None or version.kind != S_IFREG:
            self._directory.has_met_the_unknown |= path.endswith(b".ref")
            return None
        # Both times must be later, since a chmod or a copy of the workspace changes only the ctime.
        is_later = min(version.meta.mtime, version.meta.ctime) > self._until
        if not is_later or path in self._witnessed or role_of(path) is Role.OBJECT:
            try:
                return self._directory.read(version, offset, length)
            except Unavailable as reason:
                self._directory.why_unknown = str(reason)
        self._directory.has_met_the_unknown = True
        raise ContentsUnavailable

    @cached_property
    def _laid_over(self) -> dict[bytes, list[bytes]]:
        found = defaultdict(list)
        for path in self._overlay:
            above, _, name = path.rpartition(b"/")
            found[above].append(name)
        return found

    def listing(self, path: bytes) -> list[bytes]:
        names = {*self._directory.listing(path), *self._laid_over.get(path, ())}
        return sorted(name for name in names if self._overlay.get(path + b"/" + name, True))


class WorkPeriod:
    """A part of the work during which nobody else changed the repository.

    `moves` has the old and new value of each ref that it changed.
    """

    def __init__(self, before: Refs, after: Refs, now: Refs, touched: Iterable[bytes]) -> None:
        self.before, self.after = before, after
        self.logged: set[bytes] = set()  # the refs whose logs it may have changed
        self.moves: dict[bytes, tuple[bytes | None, bytes | None]] = {}
        touched, candidates = set(touched), set()
        for path in touched:
            worktree, name = split_worktree(path)
            if (role := role_of(path)) is Role.LOG:
                self.logged.add(ref_of_log(path))
            elif role is Role.REF and name != PACKED and not name.startswith(b"reftable"):
                candidates.add(path)
        self.has_lost_packed_refs = PACKED in touched and before.packed is None
        if PACKED in touched:
            packed = now.packed if after.packed is None else after.packed
            candidates.update(name for name, _ in (before.packed or {}).items() ^ (packed or {}).items())
        for worktree in {split_worktree(path)[0] for path in touched if b"reftable/" in path}:
            was, left = before.stack(worktree), after.stack(worktree)
            for one, other in ((was, left), (left, was)):
                self.logged.update(worktree + name for name in (one.logged(besides=other) if one else ()))
            stacks = list(filter(None, (was, left)))
            if not all(stack.tables for stack in stacks):
                stacks += filter(None, [now.stack(worktree)])
            candidates.update(worktree + name for stack in stacks for name in stack.records)
        for ref in candidates:
            old, new = before.get(ref), after.get(ref)
            if UNKNOWN in (old, new) and PACKED not in touched:
                old, new = self._inferred(ref, old, new)
            if old != new or old == UNKNOWN:
                self.moves[ref] = old, new

    def _inferred(
        self, ref: bytes, old: bytes | None, new: bytes | None
    ) -> tuple[bytes | None, bytes | None]:
        """Infers unknown values from the reflog, if `git gc` replaced `packed-refs` underneath the mount."""
        if new == UNKNOWN and not self.after.stack() and self.after.files.size(ref) is None:
            new = None  # If the ref had also been packed, deleting it would have changed `packed-refs`.
        earlier, later = self.before.log(ref), self.after.log(ref)
        if old == UNKNOWN and earlier is not None and later and len(later) > len(earlier):
            old = later[len(earlier)].old if is_id(later[len(earlier)].old) else None
        return old, new


class Timeline:
    """The history of a repository's refs during the work, divided into runs by other writers' changes.

    `deltas` are the work's net changes to the git directory, and `kept` are others' changes, which stay.
    `ours` are the work's individual changes. They are needed only if others' changes came between them.
    """

    def __init__(
        self, directory: GitDirectory, deltas: Sequence[Delta], ours: Sequence[Change], kept: Sequence[Change]
    ) -> None:
        self._directory = directory
        self.now = Refs(GitSnapshot(directory, {}))
        self.runs: list[WorkPeriod] = []
        overlay: dict[bytes, Version | None] = {}
        for is_ours, stretch in reversed(list(self._stretches(deltas, ours, kept))):
            old = directory.sides(stretch, after=False)
            if is_ours:
                new, until = directory.sides(stretch, after=True), self._end_of(stretch)
                before, after = (
                    Refs(GitSnapshot(directory, overlay | s, until, s), self.now) for s in (old, new)
                )
                touched = directory.sides((delta for delta in stretch if delta.kind), after=False)
                self.runs.insert(0, WorkPeriod(before, after, self.now, touched))
            overlay |= old

    def _stretches(
        self, deltas: Sequence[Delta], ours: Sequence[Change], kept: Sequence[Change]
    ) -> Iterator[tuple[bool, Sequence[Delta]]]:
        """Yields the net changes of each period in order, with whether the work made them."""
        reader = self._directory.reader
        # A ref that differs between two of our steps, with no change kept, was moved underneath the mount.
        is_broken = any(
            not reader.versions.same(*other_edit)
            for delta in deltas
            if delta.other_edits and role_of(self._directory.path(delta.new or delta.old) or b"") is Role.REF
            for other_edit in delta.other_edits
        )
        if not ours or not (is_broken or (kept and kept[0].seq < ours[-1].seq)):
            yield True, deltas
            yield False, reader.net(kept)
            return
        own = {change.seq for change in ours}

        def stretch_of(change: Change) -> tuple[bool, object]:
            return change.seq in own, is_broken and change.seq in own and change.step

        for (is_ours, _), changes in groupby(sorted([*ours, *kept], key=attrgetter("seq")), stretch_of):
            yield is_ours, reader.net(list(changes))

    def _end_of(self, deltas: Iterable[Delta]) -> int:
        """When the last step behind these deltas ended, in nanoseconds."""
        sides = (side for delta in deltas for side in (delta.old, delta.new) if side)
        ids = {side.version.change.step for side in sides if side.version.change}
        steps = [self._directory.reader.store.step(each) for each in ids]
        return max((int(s.ended * 1e9) if s and s.ended else _NEVER for s in steps), default=_NEVER)

    @property
    def before(self) -> Refs:
        return self.runs[0].before

    @property
    def why_unknown(self) -> str:
        return self._directory.why_unknown

    @cached_property
    def moves(self) -> dict[bytes, list[tuple[bytes | None, bytes | None]]]:
        """Each ref's values before and after each run that moved it."""
        found = defaultdict(list)
        for run in self.runs:
            for ref, move in run.moves.items():
                found[ref].append(move)
        return dict(sorted(found.items()))

    def was_moved_by_others(self, ref: bytes) -> bool:
        """Whether someone else moved the ref after the work first moved it, or else after the work began.

        A move that was later reversed does not count.
        """
        moves = self.moves.get(ref) or [(None, self.before.get(ref))]
        following = [*(old for old, _ in moves[1:]), self.now.get(ref)]
        return any(new != found or new == UNKNOWN for (_, new), found in zip(moves, following, strict=True))

    @property
    def may_have_lost_a_ref(self) -> bool:
        """Whether the work may have deleted a ref whose tables were then compacted underneath the mount."""
        now = self.now.stack()
        stacks = ((run.before.stack(), run.after.stack()) for run in self.runs)
        return any(now and was and left and now.may_hide_a_deletion(was, left) for was, left in stacks)

    @cached_property
    def is_undisturbed(self) -> bool:
        """Whether nobody else has moved any ref."""
        refs = {*self.now.names, *self.runs[-1].after.names}
        return not any(map(self.was_moved_by_others, refs))
