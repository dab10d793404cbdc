"""Takes back a change to the file `shallow`, entry by entry, in a repository where later work stays.

Each entry is a commit whose parents git treats as absent. A fetch with `--depth` adds entries and leaves the
parents on the disk, so removing the entries brings the history back.
"""

import contextlib

from cowfs.git.files import ContentsUnavailable
from cowfs.git.graph import Ancestry, Graph
from cowfs.git.refs import is_id
from cowfs.history.git.views import GitDirectory, GitSnapshot, Timeline
from cowfs.history.versions import Version
from cowfs.restore.plan import Action, Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.git.files import GitFileActions
from cowfs.restore.units.git.objects import ObjectCheck

SHALLOW = b"shallow"
_LONGEST_SEARCH = 100_000  # commits


def entries(directory: GitDirectory, version: Version | None) -> set[bytes]:
    """The commits that a version of the file lists. Raises `ContentsUnavailable`."""
    return set(filter(is_id, (GitSnapshot(directory, {SHALLOW: version}).read(SHALLOW) or b"").split()))


def present_entries(directory: GitDirectory, version: Version | None) -> set[bytes]:
    with contextlib.suppress(ContentsUnavailable):
        return entries(directory, version)
    return set()


def take_back(
    directory: GitDirectory,
    timeline: Timeline,
    editing: GitFileActions,
    object_check: ObjectCheck,
    outcome: Draft,
) -> list[Action]:
    """The actions that restore the file. It also tells `object_check` which commits will be shallow."""
    path, present = directory.site.path_of(SHALLOW), present_entries(directory, directory.present(SHALLOW))
    object_check.cut_history_at(present)
    try:
        earlier, left = (entries(directory, files[SHALLOW]) for files in (editing.earlier, editing.later))
    except ContentsUnavailable:
        outcome.failures.append(Problem(path, Code.UNAVAILABLE, f"cannot go back: {timeline.why_unknown}"))
        return []
    wanted = present | {commit for commit in earlier - left if object_check.has(commit)}
    object_check.cut_history_at(wanted)
    uncut = Graph(object_check.graph.read, earlier)
    tips = filter(None, map(timeline.before.resolve, timeline.before.names))
    was_reachable = Ancestry(uncut, filter(is_id, tips), _LONGEST_SEARCH)
    for entry in sorted((left - earlier) & present):
        commit = uncut.commit(entry)
        # A commit that the fetch itself brought never had its parents here, and its entry must stay.
        had_parents = commit is not None and (
            all(map(uncut.commit, commit.parents)) or entry in was_reachable
        )
        if commit and had_parents and all(map(object_check.is_whole, commit.parents)):
            wanted.remove(entry)
        elif entry in was_reachable:
            reason = (
                f"git has pruned the history before {entry[:7].decode()}; `git fetch --unshallow` gets it"
            )
            outcome.failures.append(Problem(path, Code.UNAVAILABLE, reason))
    object_check.cut_history_at(wanted)
    lines = b"".join(commit + b"\n" for commit in sorted(wanted))
    return [] if wanted == present else editing.write(SHALLOW, lines or None)
