"""Runs a command in a fork, or in a past state, for which it makes a temporary fork."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from stat import S_ISDIR

from cowfs.errors import CowfsError
from cowfs.forks import running
from cowfs.forks.running import Command as Command
from cowfs.locate import is_within
from cowfs.past.state import PastState
from cowfs.protocol import fork_results, past_results

_SURVEYED_ENTRIES = 2000
_SURVEY_QUESTIONS = 8
_INSTEAD = "`cowfs checkout REF DIR` writes the state into a directory, and needs no mount"


def _require_words(command: Command) -> None:
    if not command.words:
        raise CowfsError("usage", "there is no command to run", "give it after `--`")


def run(client: past_results.Service, state: PastState, command: Command) -> running.CommandResult:
    """Runs the command in `state`, and adds the gaps that it meets to `state.gaps`."""
    _require_words(command)
    with _scratch([root["path"] for root in state.description["roots"]]) as scratch:
        try:
            ended = running.in_a_temporary_fork(f"{scratch}/forks", client.store, state.description, command)
        except CowfsError as error:
            if error.code in ("no_namespaces", "mount_failed"):
                error.hint += f"; {_INSTEAD}"
            raise
    state.gaps.update(dict.fromkeys(ended.gaps))
    return ended


@contextmanager
def _scratch(roots: Sequence[str]) -> Iterator[str]:
    """A temporary directory for the command's writes.

    It must lie outside every root, or the writes would be recorded. /tmp is often in memory, so /var/tmp is
    preferred.
    """
    import tempfile  # late, since `run --fork` does not need it

    places = filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm"))
    for place in map(os.path.realpath, places):
        if os.access(place, os.W_OK) and not any(is_within(place, root) for root in roots):
            with tempfile.TemporaryDirectory(prefix="cowfs-", dir=place, ignore_cleanup_errors=True) as found:
                yield found
                return
    raise CowfsError("unavailable", "there is nowhere to put the command's writes", "set TMPDIR")


def find_unmounted_changes(state: PastState) -> None:
    """Looks near the top of the tree for changes made while unmounted. Deeper ones are found when read."""
    waiting, seen, questions = list(state.ask([b""])), 0, 0
    for directory in waiting:
        if seen > _SURVEYED_ENTRIES or questions > _SURVEY_QUESTIONS:
            return
        if directory.info.st_size > 64 * _SURVEYED_ENTRIES:
            continue
        settled, unsure = state.listing(directory)
        state.note(directory.path, directory.doubt)
        entries = [*settled, *state.ask(unsure[:_SURVEYED_ENTRIES])]
        seen, questions = seen + len(entries), questions + bool(unsure)
        for entry in entries:
            state.note(entry.path, entry.doubt)
        waiting += (entry for entry in entries if S_ISDIR(entry.info.st_mode))


def execute(
    client: past_results.Service, ref: int | str, after: bool, command: Command
) -> past_results.Executed:
    with PastState.of(client, ref, after, assess=True) as state:
        if state.description["was_unmounted"]:
            find_unmounted_changes(state)
        return _result(state, run(client, state, command))


def in_fork(client: past_results.Service, name: str, command: Command) -> fork_results.RanInFork:
    """Runs the command in a fork, which is made from the present if the name is new."""
    _require_words(command)
    opened: fork_results.OpenFork = client.call("fork.open", {"name": name})
    with PastState(client, opened["state"]) as state:
        if state.description["was_unmounted"] and not opened["is_new"]:
            find_unmounted_changes(state)
        ended = running.in_a_fork(opened["store"], name, state.description, command)
        state.gaps.update(dict.fromkeys(ended.gaps))
        return {**_result(state, ended), "fork": name, "is_new": opened["is_new"]}


def _result(state: PastState, ended: running.CommandResult) -> past_results.Executed:
    if ended.error and ended.status == 125:
        raise ended.error
    result: past_results.Executed = {
        "status": ended.status,
        "state": state.description["title"],
        "gaps": state.problems(),
    }
    if ended.error:
        result["error"] = ended.error.as_json()
    return result
