"""Edits that a hard link has carried out of the workspace, where no restore may follow."""

from collections.abc import Iterator, Sequence
from stat import S_IFREG

from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.restore.plan import Action
from cowfs.restore.problems import Code, Problem
from cowfs.store.records import Meta

EDIT_ESCAPED = (
    "it was edited in place while it had a hard link outside the workspace, as in uv's or pnpm's cache; "
    "that other name keeps the edit"
)


def escaped_edits(reader: Reader, deltas: Sequence[Delta], actions: Sequence[Action]) -> Iterator[Problem]:
    """While a file still has a name inside, it is rewritten in place, and its other names follow."""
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
