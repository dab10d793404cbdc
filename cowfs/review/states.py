"""The methods that serve past states to `checkout`, `exec` and `bisect`, which run in the caller's process.

A file whose ctime is older than the state has not changed since, so the caller reads it straight from the
real directory. It asks these methods only about the other files.
"""

import base64
import contextlib
import os
import time
from collections.abc import Iterator
from itertools import chain, takewhile
from stat import S_IFDIR, S_IFREG

from cowfs.capture.turns.open_turns import step_ref
from cowfs.errors import CowfsError
from cowfs.history import points, refs
from cowfs.history.reader import Reader
from cowfs.history.snapshot import FoundVersion
from cowfs.history.states import TICK_NS, PastState, TimedChangesSince
from cowfs.linux import served_user
from cowfs.protocol import params, past_results
from cowfs.retention.quota import PINS
from cowfs.review import describe, targets
from cowfs.settings import state_home
from cowfs.store.chunks import Unavailable
from cowfs.store.records import BLOCK, block_count
from cowfs.tree.nodes import Node
from cowfs.workspace.workspace import Peer, Workspace

_MOST_KEPT = 4
_BYTES_PER_REPLY = 4 << 20
# The open states, by key. They are global because, with nothing mounted, each call opens a new `Workspace`.
_kept: dict[str, TimedChangesSince] = {}


def _keep(key: str, changes: TimedChangesSince) -> TimedChangesSince:
    _kept[key] = changes
    for oldest in list(_kept)[:-_MOST_KEPT]:
        del _kept[oldest]
    return changes


def _readable_by_the_caller(pins: str) -> str:
    """Returns a path by which the caller can open the file of pins.

    Under a root daemon the user cannot enter the store, so the file gets a hard link outside it.
    """
    if (user := served_user.user()) is None:
        return pins
    os.chown(pins, 0, user.gid)
    os.chmod(pins, 0o640)
    link = f"{os.path.dirname(state_home())}/{PINS}.{os.stat(pins).st_ino}"
    with contextlib.suppress(FileExistsError):
        os.link(pins, link)
    return link


def open_state(workspace: Workspace, peer: Peer, given: params.StateOpen) -> past_results.OpenState:
    workspace.kernel.barrier()
    with workspace.history_lock:
        return open_at(workspace, *locate(workspace, peer, given.ref, given.after), assess=given.assess)


def locate(workspace: Workspace, peer: Peer, ref: params.Ref | None, after: bool) -> tuple[int, int, str]:
    """Returns a state's point, its time in nanoseconds and its title. With no `ref`, that is the present."""
    workspace.require_alive()
    with workspace.reading() as reader:
        point, when, title = reader.horizon, time.time(), "the present"
        if ref is not None:
            target = targets.for_a_state(reader, peer, ref)
            point, when, title = target.point(reader, after), target.time(after), target.title(after)
    # A float of seconds is less precise than a ctime in nanoseconds, so allow a microsecond.
    return point, int(when * 1e9) + 1000, title


def open_at(workspace: Workspace, point: int, when: int, title: str, assess: bool) -> past_results.OpenState:
    workspace.require_alive()
    with workspace.reading() as reader:
        key = os.urandom(8).hex()
        state = PastState(reader, _keep(key, TimedChangesSince(point, when)))
        state.calibrate()
        pins = os.path.join(workspace.store.directory, PINS)
        with contextlib.suppress(OSError):
            os.close(os.open(pins, os.O_CREAT | os.O_RDONLY, 0o600))
            pins = _readable_by_the_caller(pins)
        gaps = [*_unrecorded(reader, state.changes)]
        is_doubtful = assess and any(state.known_gaps())
        tree = workspace.recorder.tree
        result: past_results.OpenState = {
            "view": {"key": key, "point": point, "when": state.changes.when},
            "title": title,
            "settled": state.changes.settled,
            "roots": [_root(workspace, name, node) for name, node in _roots(workspace).items()],
            "attached_roots": [
                os.fsdecode(tree.path(node, name)) for node, name in _attached_roots(workspace)
            ],
            "pins": pins,
            "was_unmounted": bool(state.spans),
            "gaps": describe.problems(gaps),
        }
    if is_doubtful:
        # Check again with changes paused, because a file that was being written only seemed lost.
        with _state(workspace, params.OfState(**result["view"])) as (_, state):
            result["gaps"] += describe.problems(state.known_gaps())
    return result


def close_state(workspace: Workspace, peer: Peer, given: params.OfState) -> dict[str, bool]:
    return {"closed": _kept.pop(given.key, None) is not None}


def _roots(workspace: Workspace) -> dict[bytes, Node]:
    root = workspace.recorder.tree.root
    return {
        b"": root,
        **{name: node for name, node in (root.attached_roots or {}).items() if name.startswith(b"..")},
    }


def _attached_roots(workspace: Workspace) -> list[tuple[Node, bytes]]:
    """Returns the names inside further roots that cowfs redirects to another root, or hides."""
    tree = workspace.recorder.tree
    with workspace.lock:
        holders = (
            [node for node in tree.nodes.values() if node.attached_roots] if tree.root.attached_roots else []
        )
    return [(node, name) for node in holders if node is not tree.root for name in node.attached_roots or ()]


def _root(workspace: Workspace, name: bytes, node: Node) -> past_results.StateRoot:
    paths = {b"": workspace.path, **workspace.recorder.roots.paths()}
    info = os.fstat(node.fd)
    return {
        "name": os.fsdecode(name),
        "path": paths[name],
        "underneath": f"/proc/{os.getpid()}/fd/{node.fd}" if workspace.kernel.is_mounted else paths[name],
        "identity": [info.st_dev, info.st_ino],
    }


def _unrecorded(reader: Reader, changes: TimedChangesSince) -> Iterator[tuple[bytes, str]]:
    """Yields the gaps that the steps since the state's point have recorded."""
    store, point = reader.store, changes.point
    later = (takewhile(lambda turn: turn.point >= point, each) for each in (store.turns(), store.restores()))
    begun = next((turn for turn in store.turns() if turn.point < point), None)
    numbers = {*(turn.id for turn in chain(*later)), *store.state.open, *([begun.id] if begun else [])}
    numbers.update(step[0] for step in changes.steps)
    for step in chain.from_iterable(map(store.steps, numbers)):
        if step.point >= point or step.last >= point:
            for reason, gap in step.gaps.items():
                yield from ((path, str(reason)) for path in gap.paths or [b""])
                if gap.count > len(gap.paths) > 0:
                    yield b"", f"{gap.count - len(gap.paths):,} more paths of {step_ref(step.id)}: {reason}"


@contextlib.contextmanager
def _state(workspace: Workspace, given: params.OfState) -> Iterator[tuple[Reader, PastState]]:
    """Opens the state with changes paused, so that the real files and the records agree."""
    workspace.require_alive()
    with workspace.history_lock:
        if given.key not in _kept:
            with workspace.reading() as reader:
                if not workspace.retention.has_kept(given.point):
                    raise refs.expired("that state")
                PastState(reader, _keep(given.key, TimedChangesSince(given.point, given.when)))
        with workspace.paused(), workspace.reading() as reader:
            yield reader, PastState(reader, _kept[given.key])


class _Finder:
    """Looks up paths in a state, and caches the directories on the way."""

    def __init__(self, reader: Reader, state: PastState) -> None:
        self._state, self._tree = state, reader.live.tree
        self._directories: dict[bytes, FoundVersion | None] = {}

    def __call__(self, text: str) -> FoundVersion | None:
        names = self._tree.split(os.fsencode(text))
        inner = names[1:] if names and names[0] in (self._tree.root.attached_roots or ()) else names
        if "\0" in text or b".." in inner or b"." in inner:
            raise CowfsError("usage", f"{text!r} is not a path in the state", "give it without `.` or `..`")
        return self._find(names)

    def _find(self, names: list[bytes]) -> FoundVersion | None:
        if not names:
            return self._state.root()
        if (above := b"/".join(names[:-1])) not in self._directories:
            self._directories[above] = self._find(names[:-1])
        directory = self._directories[above]
        is_directory = directory and directory.version.kind == S_IFDIR
        return self._state.child(directory, names[-1]) if directory and is_directory else None


def find(workspace: Workspace, peer: Peer, given: params.StateFind) -> past_results.StateEntries:
    with _state(workspace, given) as (reader, state):
        finder = _Finder(reader, state)
        found = (finder(path) for path in given.paths)
        return {
            "entries": [
                _entry(workspace, reader, state, each, given.names) if each else None for each in found
            ]
        }


def _entry(
    workspace: Workspace, reader: Reader, state: PastState, found: FoundVersion, names: bool
) -> past_results.StateEntry:
    meta, node, lost = found.version.meta, None, ""
    is_directory = found.version.kind == S_IFDIR
    if is_directory:
        node = state.node_of(found)
    elif found.version.kind == S_IFREG:
        try:
            content = reader.versions.content(found.version)
            is_whole = content.in_file == [(0, block_count(meta.size))]
            node = content.node if is_whole and content.seen and content.seen.size == meta.size else None
        except Unavailable as reason:
            lost = str(reason)
    is_stand_in = node in workspace.recorder.roots.placeholders
    entry: past_results.StateEntry = {
        "stat": [
            *(meta.mode, meta.ino, meta.nlink, meta.uid, meta.gid, meta.size, meta.rdev),
            *(state.mtime_of(found), meta.ctime, 0 if meta.sparse else -(-meta.size // 512)),
        ],
        "target": os.fsdecode(meta.target),
        "xattrs": {
            os.fsdecode(key): base64.b64encode(value).decode() for key, value in (meta.xattrs or {}).items()
        },
        "doubt": "" if is_stand_in else lost or state.doubt(found),
        "is_lost": bool(lost),
        "live": None,
        "changed": [os.fsdecode(name) for name in state.since.held.get(found.oid, ())]
        if is_directory
        else [],
    }
    # The caller detects a change by its ctime, which a second change in the same clock tick would not move.
    if node and not is_stand_in and (now := reader.live.meta(node)).ctime < time.time_ns() - TICK_NS:
        entry["live"] = {"path": os.fsdecode(reader.live.path(node)), "ino": now.ino, "ctime": now.ctime}
    if is_directory and names:
        entry["names"] = [os.fsdecode(name) for name in state.names_in(found)]
    return entry


def read(workspace: Workspace, peer: Peer, given: params.StateRead) -> past_results.StatePieces:
    """Reads as many of the paths as fit in a reply, the last perhaps in part.

    `offset` applies to the first.
    """
    pieces: list[past_results.StatePiece] = []
    room, offset = min(given.length, _BYTES_PER_REPLY), given.offset
    with _state(workspace, given) as (reader, state):
        finder = _Finder(reader, state)
        for path in given.paths:
            if room <= 0:
                break
            piece: past_results.StatePiece = {"blocks": [], "next": None, "error": ""}
            pieces.append(piece)
            try:
                room = _fill(reader, piece, finder(path), offset, room)
            except Unavailable as reason:
                piece["error"] = str(reason)
            offset = 0
    return {"pieces": pieces}


def _fill(
    reader: Reader, piece: past_results.StatePiece, found: FoundVersion | None, offset: int, room: int
) -> int:
    if found is None:
        raise Unavailable("it was removed underneath the mount just now")
    content, first = reader.versions.content(found.version), offset // BLOCK
    is_sparse = found.version.meta.sparse
    blocks = reader.versions.data_blocks(content) if is_sparse else range(first, block_count(content.size))
    for number in blocks:
        if first <= number < block_count(content.size):
            if room <= 0:
                piece["next"] = number * BLOCK
                break
            data = reader.versions.block(content, number)
            piece["blocks"].append((number * BLOCK, base64.b64encode(data).decode()))
            room -= len(data)
    return room


def between(workspace: Workspace, peer: Peer, given: params.Between) -> past_results.Between:
    """The steps and restores that lead from one state to another, in the order that they finished in."""
    workspace.kernel.barrier()
    with workspace.reading() as reader:
        store = reader.store
        start, end = points.oldest_point(store, reader.horizon), reader.horizon
        if given.good is not None:
            start = targets.for_a_state(reader, peer, given.good).point(reader, after=True)
        if given.bad is not None:
            end = targets.for_a_state(reader, peer, given.bad).point(reader, after=True)
        if start > end:
            hint = "--good names the older state, in which the command still passed"
            raise CowfsError("usage", f"{given.good or 'the oldest state'} came after {given.bad}", hint)
        steps = [step for step in store.all_steps() if step.first and step.last >= start and step.first < end]
        turns = {number: store.turn(number) for number in {step.id[0] for step in steps}}
        found: list[past_results.Candidate] = []
        for step in sorted(steps, key=lambda step: step.last):
            turn = turns[step.id[0]]
            if turn is None or turn.expired:
                raise refs.expired(f"step {step_ref(step.id)}, which lies between those states,")
            found.append(
                {
                    "ref": step_ref(step.id),
                    "label": step.label or turn.label,
                    "session": turn.session,
                    "first": step.first,
                    "last": step.last,
                }
            )
        return {"steps": found}
