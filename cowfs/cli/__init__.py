"""The `cowfs` command.

`begin`, `step`, `end` and `hook` run on every tool call of an agent, so they are dispatched before
click, typing or the client is imported.
"""

import os
import sys

from cowfs.cli.invocation import Invocation
from cowfs.errors import CowfsError

_INTERRUPTED = 130
_READER_GONE = 141


def main(argv: list[str] | None = None) -> int:
    call = Invocation(sys.argv[1:] if argv is None else argv)
    try:
        status = _run_and_report(call)
        call.out.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        call.out.discard()
        return _READER_GONE


def _run_and_report(call: Invocation) -> int:
    try:
        status = _dispatch(call)
        call.out.flush()
        return status
    except BrokenPipeError:
        raise
    except CowfsError as error:
        failure = error
    except OSError as error:
        cause = error.strerror or str(error)
        failure = CowfsError("unavailable", f"{error.filename}: {cause}" if error.filename else cause)
        call.out.discard_if_unwritable()
    call.report(failure)
    if call.command == "hook":
        return 1  # Harnesses read 2 as "block the tool call".
    if call.command in ("run", "exec", "entrypoint") and failure.code != "usage":
        return 125
    return failure.exit_code


def _dispatch(call: Invocation) -> int:
    if instruction := os.environ.get("_COWFS_COMPLETE"):
        from cowfs.cli.commands import completion

        return completion.answer(instruction)
    call.take_command()
    if call.command == "hook":
        # Unknown options are ignored, so that no mistake in a harness's settings can stop its agent.
        call.take_common_options()
        if os.isatty(0):
            call.words = ["--help"]
        if "--help" not in call.words and "-h" not in call.words:
            from cowfs.agents import hook

            return hook.main(call.directory, call.words)
    if call.command in ("begin", "step", "end"):
        from cowfs.cli import quick_turns

        if (params := quick_turns.plain_options(call)) is not None:
            return quick_turns.mark(call, params)
    match call.command, call.words:
        case "run", ["--fork", name, "--", program, *arguments] if not name.startswith("-"):
            # Many of these may run at once, so they are spared the time and memory of loading click.
            from cowfs.cli.fork_run import run_in_fork

            return run_in_fork(call, name, [program, *arguments], {})
    from cowfs.cli import parser

    return parser.dispatch(call)
