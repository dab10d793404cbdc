"""`undo`, `restore` and `redo`: the commands that return files to an earlier state."""

from cowfs.cli import restores
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import AFTER, ALL, OF_SESSION, RESTORING, Option, one_or_more
from cowfs.cli.output.phrases import titled
from cowfs.cli.refs import begins_with_a_path, ref_and_paths, similar_paths
from cowfs.errors import CowfsError


@command(
    "undo",
    "[REF] [PATH...]",
    "take back the newest turn, or just REF",
    Option("--count", "N", "take back the newest N turns", type=one_or_more),
    Option("--steps", "N", "take back the newest N steps", type=one_or_more),
    Option("--hunk", "N", "only this hunk of PATH, as `diff` counts them", type=one_or_more, multiple=True),
    OF_SESSION,
    *RESTORING,
)
def undo(
    call: Invocation,
    operands: list[str],
    count: int | None,
    steps: int | None,
    hunk: list[int] | None,
    session: str | None,
    **switches: bool,
) -> int:
    """Repeat it to go further back. With a REF, or paths of one, later work is kept. With paths alone, it
    takes back the newest change to each. Nothing is destroyed: `cowfs redo` reverses it, and what it
    overwrites goes to the quarantine.

    If a path has changed since, that is a conflict: nothing is changed, and it exits with 3. --merge,
    --skip-conflicts and --force let it go ahead. It exits with 4 if it did only a part.
    """
    if sum(map(bool, (operands, count, steps))) > 1:
        raise CowfsError("usage", "give only one of REF, --count and --steps", "`cowfs undo --help` explains")
    is_by_path = begins_with_a_path(call, operands)
    try:
        if is_by_path:
            by_path = {
                "paths": list(map(call.path, operands)),
                "newest": True,
                "hunk": hunk,
                "session": session,
            }
            return restores.apply(call, switches, "undo", by_path)
        with ref_and_paths(call, operands) as params:
            params |= {"count": count, "steps": steps, "session": session, "hunk": hunk}
            return restores.apply(call, switches, "undo", params)
    except CowfsError as error:
        is_unknown = len(operands) == 1 and error.code == ("no_such_path" if is_by_path else "unknown_ref")
        if is_unknown and (hint := similar_paths(call, operands[0], "undo")):
            message = f"{operands[0]} is no REF, and no recorded path has exactly that name"
            raise CowfsError(error.code, message, hint) from None
        raise


@command(
    "restore",
    "REF [PATH...]",
    "return the workspace, or those paths, to just before REF",
    AFTER,
    Option("--exact", "", "as --keep-times, and also remove the git objects made since"),
    *RESTORING,
)
def restore(call: Invocation, operands: list[str], **switches: bool) -> int:
    """Unlike `undo REF`, it also takes back all that came later, whoever made it. Given a
    checkpoint or a time, it returns to that. `cowfs redo` reverses it.
    """
    with ref_and_paths(call, operands) as params:
        point = "the last turn" if operands[0].lower() == "last" else titled(operands[0])
        side = "after" if switches["after"] else "before"
        subject = f"to {point}" if point.startswith(("checkpoint", "time")) else f"to {side} {point}"
        return restores.apply(call, switches, "restore", params, subject)


@command(
    "redo",
    "",
    "reverse the newest undo or restore",
    OF_SESSION,
    Option(
        "--all",
        "",
        "take back every undo and restore since the last other change, and list every path",
        name="everything",
    ),
    *(option for option in RESTORING if option is not ALL),
)
def redo(call: Invocation, session: str | None, **switches: bool) -> int:
    """Repeat it to go further back. It exits with 3, and changes nothing, if a path has changed since."""
    return restores.apply(call, switches, "redo", {"session": session, "all": switches["everything"] or None})
