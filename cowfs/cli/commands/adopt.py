"""`adopt`: applies a fork's changes to the workspace."""

from cowfs.cli import restores
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import RESTORING, Option

_REWORDED = {
    option.name: option
    for option in (
        Option("--force", "", "overwrite paths that changed since; implies --even-if-busy"),
        Option("--even-if-busy", "", "go ahead although a command is still running in the fork"),
        Option("--keep-times", "", "give every file the mtime that it has in the fork"),
    )
}


@command(
    "adopt",
    "NAME [PATH...]",
    "apply a fork's changes to the workspace, as one turn",
    *(_REWORDED.get(option.name, option) for option in RESTORING),
)
def adopt(call: Invocation, operands: list[str], **switches: bool) -> int:
    """`cowfs undo` takes it back. The fork stays until `cowfs discard` deletes it.

    If the workspace has changed one of the same paths since the fork was made, that is a conflict: nothing
    is changed, and it exits with 3. --merge, --skip-conflicts and --force let it go ahead. If the git branch
    has moved, the fork's commits arrive on the branch fork-NAME, and it exits with 4.
    """
    name, *paths = operands
    params = {"name": name, "paths": [call.path(path) for path in paths]}
    return restores.apply(call, switches, "adopt", params, f"fork {name}")
