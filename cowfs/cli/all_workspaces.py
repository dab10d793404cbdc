"""Repeats a command for every known workspace, for `gc --all` and `unmount --all`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cowfs.cli.invocation import Invocation
from cowfs.daemon import known_workspaces
from cowfs.errors import CowfsError


def for_each(
    call: Invocation,
    states: Sequence[str],
    act: Callable[[known_workspaces.Known], Mapping[str, object]],
    describe: Callable[[Any], str],
) -> int:
    """Calls `act` for each workspace in one of `states`, and returns the exit status.

    A failure is reported and does not stop the others.
    """
    chosen = [each for each in known_workspaces.workspaces() if each["state"] in states and each["store"]]
    results: list[dict[str, object]] = []
    failures = []
    for each in chosen:
        try:
            result = act(each)
        except CowfsError as error:
            failures.append(error)
            results.append({"path": each["path"], "error": error.as_json()})
            if not call.json:
                call.out.flush()
                call.err.labelled("error", "red", f"{each['path']}: {error.message}")
                call.hint(error.hint)
        else:
            results.append({"path": each["path"], **result})
            if not call.json:
                call.out.line((each["path"], "bold"), ": ", describe(result))
    if call.json:
        call.print_json({"workspaces": results})
    elif not chosen:
        call.out.line(f"No workspace is {'known' if 'unmounted' in states else 'mounted'}.")
    if 0 < len(failures) < len(chosen):
        return 4
    return min((error.exit_code for error in failures), default=0)
