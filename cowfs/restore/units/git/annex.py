"""Keeps git-annex's location log true of the objects that a restore keeps or brings back.

The `git-annex` branch goes back or stays like any other, whereas objects are never removed. So the branch may
say that an object is absent, and git-annex would then neither count nor offer this copy. The correction goes
into `annex/journal`, whose files override those of the branch until git-annex next commits them.
"""

import hashlib
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from cowfs.git import config
from cowfs.git.files import ContentsUnavailable
from cowfs.git.graph import Graph
from cowfs.git.layout import Role, role_of
from cowfs.git.refs import Refs
from cowfs.history.git.views import GitDirectory, GitSnapshot
from cowfs.restore.plan import Action
from cowfs.restore.units.git.files import GitFileActions

_BRANCH = b"refs/heads/git-annex"
_JOURNAL = b"annex/journal"
_LINE = re.compile(rb"^(\d+(?:\.\d+)?)s ([01X]) (\S+)$", re.MULTILINE)
_UNESCAPED = {b"%": b"/", b"&c": b":", b"&s": b"%", b"&a": b"&"}  # in the file name of a key


def with_objects_listed(
    directory: GitDirectory,
    editing: GitFileActions,
    graph: Graph,
    now: Refs,
    new_refs: Mapping[bytes, bytes | None],
    actions: list[Action],
) -> list[Action]:
    """Returns the repository's `actions`, with the journal files that must be written as well."""
    tip = new_refs.get(_BRANCH, now.get(_BRANCH))
    commit = graph.commit(tip) if tip else None
    if commit is None:
        return actions
    site = directory.site
    planned = {site.inner(each.path): each for each in actions}
    after = GitSnapshot(
        directory, {path: each.target for path, each in planned.items() if each.content or each.removes}
    )
    if not directory.entry(_JOURNAL) or (_JOURNAL in planned and planned[_JOURNAL].removes):
        return actions
    written: list[Action] = []
    with suppress(ContentsUnavailable):
        settings = config.parse(after.read(b"config") or b"")
        uuid = {(each.section, each.name): each.value for each in settings}.get((b"annex", b"uuid"), b"")
        for path in sorted({*editing.later, *planned}) if uuid else ():
            if path.startswith(b"annex/") and role_of(path) is Role.OBJECT and after.version(path):
                log = _log_of(path.rpartition(b"/")[2])
                journal = _JOURNAL + b"/" + log.replace(b"_", b"__").replace(b"/", b"_")
                if corrected := _as_present(after.read(journal) or _read(graph, commit.tree, log), uuid):
                    written += editing.write_in_known_directory(journal, corrected)
    replaced = {each.path for each in written}
    return [*(each for each in actions if each.path not in replaced), *written]


def _log_of(name: bytes) -> bytes:
    """The path in the branch of the location log for the object with this file name."""
    key = re.sub(rb"%|&[csa]", lambda match: _UNESCAPED[match[0]], name)
    digest = hashlib.md5(key, usedforsecurity=False).hexdigest().encode()
    return b"/".join((digest[:3], digest[3:6], name + b".log"))


def _read(graph: Graph, tree: bytes, path: bytes) -> bytes:
    for name in path.split(b"/"):
        if (entry := (graph.entries(tree) or {}).get(name)) is None:
            return b""
        tree = entry[0]
    return (graph.read(tree) or (0, b""))[1]


def _as_present(log: bytes, uuid: bytes) -> bytes | None:
    """The log with a newest line that says that this repository has the object, or None if it has one."""
    ours = [(float(when), state) for when, state, whose in _LINE.findall(log) if whose == uuid]
    when, state = max(ours, default=(0.0, b"0"))
    if state == b"1":
        return None
    return b"".join(line + b"\n" for line in log.splitlines()) + b"%ds 1 %b\n" % (
        max(time.time(), when + 1),
        uuid,
    )
