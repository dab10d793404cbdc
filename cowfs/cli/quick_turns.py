"""The fast path of `begin`, `step` and `end`.

Scripts run these for every tool call, so this module parses their options without click and makes one request
to the daemon.
"""

from __future__ import annotations

from cowfs.cli.invocation import Invocation, take_option
from cowfs.protocol.connection import connect


def plain_options(call: Invocation) -> dict[str, object] | None:
    """Returns the request's parameters, or None if click must parse the words: for --help or a mistake."""
    words = call.words
    taken: dict[str, str] = {}
    flags = ("--session",) if call.command == "end" else ("--session", "--label", "--pid")
    while words:
        flag = words[0].partition("=")[0]
        if flag in flags:
            taken[flag] = take_option(words, flag) or ""
        elif not call.take_common_option(words):
            break
    pid = taken.get("--pid", "1")
    if words or not (pid.isdecimal() and len(pid) < 10 and int(pid)):
        words[:0] = map("=".join, taken.items())
        return None
    return {flag[2:]: int(value) if flag == "--pid" else value for flag, value in taken.items()}


def mark(call: Invocation, params: dict[str, object]) -> int:
    connection = connect(call.directory)
    try:
        result = connection.call(call.command, params)
    finally:
        connection.close()
    if call.json:
        call.print_json(result)
    elif result["id"] is None:
        call.out.line("No turn was open.")
    else:
        verb, ref = ("Ended", result["ref"]) if call.command == "end" else ("Began", str(result["id"]))
        label = f" ({result['label']})" if result.get("label") else ""
        call.out.line(f"{verb} {'step' if '.' in ref else 'turn'} {ref}{label}.")
    return 0
