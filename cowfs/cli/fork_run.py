"""`run --fork`, which runs a command in a fork and so makes no turn."""

import gc
from collections.abc import Mapping

from cowfs.cli.invocation import Invocation
from cowfs.cli.output.past import report_command, warn_about_a_new_fork
from cowfs.errors import CowfsError


def run_in_fork(call: Invocation, name: str, words: list[str], options: Mapping[str, object]) -> int:
    """`options` are the other options of `run`. They concern turns and mounts, so none may be given."""
    if given := [option for option, value in options.items() if value is not None]:
        flag = "--" + given[0].replace("_", "-")
        raise CowfsError("usage", f"{flag} does not apply to a fork, which has no turns", "leave it out")
    done = call.client().run_in_fork(name, words, directory=call.directory)
    if done["is_new"] and not call.json:
        warn_about_a_new_fork(call)
    gc.freeze()  # The collections that the interpreter runs as it exits would take a tenth of the time.
    return report_command(call, done, everything=False)
