"""Plans for files that have several names: links them again, and reports names outside the workspace."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from stat import S_IFDIR, S_IFREG

from cowfs.history.live import LiveEntry
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.history.versions import Version
from cowfs.restore.plan import Action
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Meta

EDIT_ESCAPED = (
    "it was edited in place while it had a hard link outside the workspace, as in uv's or pnpm's cache; "
    "that other name keeps the edit"
)


def escaped_edits(reader: Reader, deltas: Sequence[Delta], actions: Sequence[Action]) -> Iterator[Problem]:
    """Yields the files whose edit remains under a hard link outside the workspace.

    A file that still has a name in the workspace is not among them: it is rewritten in place, under all its
    names.
    """
    remade = {
        action.target.oid
        for action in actions
        if action.recreates and action.target and action.target.meta.nlink > 1 and not action.link_to
    }
    for delta in deltas:
        old = delta.old.version if delta.old and delta.kind else None
        if not old or not old.change or old.kind != S_IFREG or old.meta.nlink < 2:
            continue
        last = old.change
        while (following := reader.chains.following(last)) and following.before:
            last = following
        is_out_of_reach = following or (old.oid in remade and not reader.chains.object(old.oid).names)
        if is_out_of_reach and last.after and last.unlinked and _differs(old.meta, last.after):
            yield Problem(delta.path, Code.OUTSIDE_WORKSPACE, EDIT_ESCAPED)


def _differs(one: Meta, other: Meta) -> bool:
    return any(
        getattr(one, field) != getattr(other, field) for field in ("size", "mtime", "mode", "uid", "gid")
    )


def link_to_other_names(reader: Reader, actions: list[Action]) -> None:
    """Has a removed name of a hard-linked file come back as a link, if the file is still in the workspace."""
    sought: dict[tuple[int, int, int], list[Action]] = {}
    going = Counter(each.node for action in actions for each in (*action.displaced, action.going) if each)
    # Names that are only removed go last, so a link can be made first.
    replaced = {each.node for a in actions for each in (*a.displaced, a.recreates and a.current) if each}
    changing = {each.node for a in actions for each in (*a.displaced, a.current) if each}
    for action in actions:
        target = action.target
        if not action.recreates or not target or target.kind == S_IFDIR:
            continue
        if target.meta.nlink < 2:
            entry = _sibling_that_returned(reader, target)
            if entry and entry.node not in changing:
                action.link_to, action.content = entry.node, None
        elif entry := reader.live.locate(target.oid):
            names = entry.info.st_nlink
            lasts = names > going[entry.node] or (names > 1 and entry.node not in replaced)
            if entry.node.kind == target.kind and lasts:
                action.link_to, action.content = entry.node, None
        elif (last := reader.store.change(reader.chains.object(target.oid).last)) and last.after:
            sought.setdefault((last.after.ino, last.after.size, last.after.mtime), []).append(action)
    if not sought:
        return
    tree = reader.live.tree
    further = tree.root.attached_roots or {}
    tops = {further.get(tree.split(action.path)[0], tree.root) for each in sought.values() for action in each}
    for entry in chain.from_iterable(map(reader.live.walk, tops)):
        info = entry.info
        for action in sought.pop((info.st_ino, info.st_size, info.st_mtime_ns), ()):
            _link_to_survivor(reader, action, entry)
        if not sought:
            return


def _sibling_that_returned(reader: Reader, target: Version) -> LiveEntry | None:
    """For the last name of a hard-linked file: an earlier name that a restore has brought back already.

    After `rm a; rm b`, undoing the removals in either order must leave `a` and `b` one file.
    """
    change = target.change
    entry = reader.live.locate(target.oid) if change and change.previous else None
    while entry and change and (change := reader.store.change(change.previous)):
        is_one_of_several = change.before and change.before.nlink > 1
        if is_one_of_several and not change.linked and change.unlinked and change.unlinked[1] == entry.name:
            present = Version(reader.live.meta(entry.node), node=entry.node)
            return entry if reader.versions.same(target, present) else None
    return None


def _link_to_survivor(reader: Reader, action: Action, entry: LiveEntry) -> None:
    """Links to a file that was found by its inode number, and rewrites it if it differs.

    The history knows none of its remaining names, so no other action takes back what was written to it.
    """
    target, content = action.target, action.content
    assert target is not None
    present = Version(reader.live.meta(entry.node), node=entry.node)
    if target.kind == S_IFREG and content:
        try:
            action.blocks = list(reader.versions.differing(content, reader.versions.content(present)))
        except Unavailable:
            return
        action.fresh_time = bool(action.blocks) or content.size != present.meta.size
    action.link_to, action.present = entry.node, present
    action.content = content if action.fresh_time else None
