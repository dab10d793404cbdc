"""Restores a repository's hooks and configuration like ordinary files, except that `config` is merged."""

from collections.abc import Iterable

from cowfs.git import config
from cowfs.git.files import ContentsUnavailable
from cowfs.history.git.views import GitDirectory, GitSnapshot
from cowfs.history.net_changes import Delta
from cowfs.history.versions import Version
from cowfs.restore.plan import Action, Draft
from cowfs.restore.units.git.files import GitFileActions
from cowfs.restore.units.unit import PlanContext

CONFIG = b"config"


def _read(directory: GitDirectory, version: Version | None) -> bytes:
    try:
        return GitSnapshot(directory, {CONFIG: version}).read(CONFIG) or b""
    except ContentsUnavailable:
        return b""


def has_another_hash_function(directory: GitDirectory, editing: GitFileActions) -> bool:
    """Whether the repository was replaced by one with another hash function (SHA-1 or SHA-256)."""
    versions = editing.earlier.get(CONFIG), directory.present(CONFIG)
    return (
        all(versions) and len({b"objectformat = sha256" in _read(directory, each) for each in versions}) > 1
    )


def _merged(directory: GitDirectory, editing: GitFileActions, delta: Delta) -> list[Action] | None:
    if not delta.old or not delta.new or delta.other_edits or editing.is_as_left(delta):
        return None
    versions = delta.new.version, directory.present(CONFIG), delta.old.version
    left, present, wanted = texts = [_read(directory, version) for version in versions]
    merged = config.merge(left, present, wanted) if all(texts) else None
    return None if merged is None else [] if merged == present else editing.write(CONFIG, merged)


def take_back(
    context: PlanContext,
    directory: GitDirectory,
    editing: GitFileActions,
    files: Iterable[tuple[bytes, Delta]],
    plan: Draft,
) -> list[Action]:
    actions: list[Action] = []
    check = context.conflict_check(plan, context.options.merge)
    for path, delta in files:
        merged = _merged(directory, editing, delta) if path == CONFIG else None
        actions += (
            filter(None, [check.action_for(delta, context.options.force)]) if merged is None else merged
        )
    return actions
