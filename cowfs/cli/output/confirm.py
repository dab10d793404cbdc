"""Asks the user for confirmation before something is erased permanently."""

import sys

from cowfs.cli.invocation import Invocation
from cowfs.cli.options import Option
from cowfs.errors import CowfsError

YES = Option("--yes", "", "do not ask first")


def is_on_a_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def confirm(call: Invocation, question: str) -> None:
    """Raises unless the answer is yes. The question goes to standard error, so that `--json` stays valid."""
    call.out.flush()
    call.err.line(f"{question} It cannot be undone. [y/N]")
    call.err.flush()
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not answer:
        raise CowfsError(
            "usage", "there was no answer, so nothing was erased", "`--yes` erases without asking"
        )
    if answer.strip().lower() not in (b"y", b"yes"):
        raise CowfsError("declined", "nothing was erased", "answer `y` to erase")
