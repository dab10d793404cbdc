"""The click declarations of `begin`, `step` and `end`.

They serve --help, completion and mistakes; an ordinary call is handled by `cowfs.cli.quick_turns` without
loading click.
"""

from cowfs.cli import quick_turns
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import MARKING, SESSION


def _mark(call: Invocation, given: dict[str, object]) -> int:
    return quick_turns.mark(call, {name: value for name, value in given.items() if value is not None})


@command("begin", "", "open a turn, for a script or harness of your own", *MARKING)
def begin(call: Invocation, **given: object) -> int:
    """Until `cowfs end`, the changes made through the mount are one turn, which one `cowfs undo` takes
    back. It closes the session's turn before. `cowfs run` does all this for a single command.
    """
    return _mark(call, given)


@command("step", "", "start the open turn's next step", *MARKING)
def step(call: Invocation, **given: object) -> int:
    """A step, usually one tool call, can be undone by itself: `cowfs undo 7.2`."""
    return _mark(call, given)


@command("end", "", "close the open turn", SESSION)
def end(call: Invocation, **given: object) -> int:
    """Later changes are still recorded, but belong to no agent's turn."""
    return _mark(call, given)
