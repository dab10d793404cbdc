"""The operands `[REF] [PATH...]`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cowfs.cli.invocation import Invocation
from cowfs.cli.phrases import shell_word
from cowfs.errors import CowfsError


@contextmanager
def ref_and_paths(call: Invocation, operands: list[str]) -> Iterator[dict[str, object]]:
    """Gives the parameters `ref` and `paths`. Where the REF turns out to be a path, says what to type."""
    if operands and not operands[0]:
        raise CowfsError("usage", "the REF is an empty string", "`cowfs log` lists the turns")
    paths = [call.path(operand) for operand in operands[1:]]
    try:
        yield {"ref": operands[0] if operands else None, "paths": paths or None}
    except CowfsError as error:
        if error.code == "unknown_ref" and operands:
            raise _path_given_as_ref(call, operands) or error from None
        raise


def _path_given_as_ref(call: Invocation, operands: list[str]) -> CowfsError | None:
    path = call.path(operands[0])
    turns = []
    with suppress(CowfsError):
        turns = call.client().log([path])["turns"]
    # An agent's turn before a person's edit, as `undo` itself would choose.
    if turn := max(turns, key=lambda turn: (not turn["undone"], turn["marked"]), default=None):
        words = [os.path.join(".", word) if word.startswith("-") else word for word in operands]
        dry_run = ["--dry-run"] * ("--dry-run" in call.words)
        command = " ".join(map(shell_word, [call.command, str(turn["id"]), *words, *dry_run]))
        hint = f"it changed in turn {turn['id']}: `cowfs {command}`"
    elif os.path.lexists(path):
        hint = "no recorded turn changed it; `cowfs log` lists the turns"
    else:
        return None
    return CowfsError("unknown_ref", f"{operands[0]} is a path, and a REF has to come before it", hint)
