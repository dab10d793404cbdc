"""Turns the command line into a call of one command's handler, and prints help."""

import argparse
import importlib
from typing import NoReturn

from cowfs import __version__
from cowfs.cli import marking
from cowfs.cli.commands import COMMANDS, GROUPS, Command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import COMMON
from cowfs.errors import CowfsError

_REFS = "A REF is a turn (7), a step (7.2), a restore (r3), a checkpoint's name, or `last`."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CowfsError("usage", message, f"`{self.prog} --help` lists what it takes")


def dispatch(call: Invocation) -> int:
    if call.command in ("--version", "-V"):
        call.take_common_options()
        if call.json:
            call.print_json({"version": __version__})
        else:
            call.out.line(f"cowfs {__version__}")
        return 0
    if call.command == "help" and call.words:
        from cowfs.cli import main

        return main([*call.words, "--help"])
    if call.command in ("help", "--help", "-h") or not (call.command or call.json):
        _print_overview(call)
        return 0 if call.command else 2
    if call.command == "quarantine":
        call.take_common_options()
        if call.words in (["-h"], ["--help"]):
            _print_commands(call, [c for c in COMMANDS.values() if c.name.startswith("quarantine ")])
            return 0
        action = call.words.pop(0) if call.words and not call.words[0].startswith("-") else "list"
        call.command += f" {action}"
    if (command := COMMANDS.get(call.command)) is None:
        raise _unknown_command(call.command)
    args = _parse(call, command)
    module, function = command.handler.split(".")
    status: int = getattr(importlib.import_module(f"cowfs.cli.{module}"), function)(call, args)
    return status


def mark(call: Invocation, args: argparse.Namespace) -> int:
    given = {option.name: getattr(args, option.name) for option in COMMANDS[call.command].options}
    return marking.mark(call, {name: value for name, value in given.items() if value is not None})


def _unknown_command(name: str) -> CowfsError:
    import difflib

    hint = "`cowfs --help` lists the commands"
    if not name or name.startswith("-"):
        return CowfsError("usage", f"a command has to come before {name}" if name else "no command", hint)
    if close := difflib.get_close_matches(name.lower(), COMMANDS, n=1):
        hint = f"did you mean `cowfs {close[0]}`?"
    return CowfsError("usage", f"there is no command {name!r}", hint)


def _parse(call: Invocation, command: Command) -> argparse.Namespace:
    runs_a_command = command.name == "run"
    parser = _Parser(
        prog=f"cowfs {command.name}",
        usage=f"%(prog)s [OPTIONS] {'-- ' * runs_a_command}{command.operands}",
        description=f"{command.summary[0].upper()}{command.summary[1:]}.",
        epilog=_REFS if "REF" in command.operands else None,
        allow_abbrev=False,
    )
    for option in (*command.options, *COMMON):
        parser.add_argument(option.flag, help=option.summary, **option.details)
    if runs_a_command:
        parser.add_argument("operands", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
        args = parser.parse_args(call.words)
        args.operands = args.operands[1:] if args.operands[:1] == ["--"] else args.operands
        call.words = []  # A `--json` among them is CMD's.
    else:
        call.take_common_options()
        words = call.words
        # Before Python 3.13, `parse_intermixed_args` reads what follows `--` as options.
        end = words.index("--") if "--" in words else len(words)
        parser.add_argument("operands", nargs="*", help=argparse.SUPPRESS)
        args = parser.parse_intermixed_args(words[:end])
        args.operands += words[end + 1 :]
    call.json |= args.json
    for directory in args.C:
        call.enter(directory)
    if args.store is not None:
        call.use_store(args.store)
    names = command.operands.split()
    required = [name for name in names if not name.startswith("[")]
    if missing := required[len(args.operands) :]:
        parser.error(f"{command.name} needs {' and '.join(name.rstrip('.') for name in missing)}")
    if len(args.operands) > len(names) and "..." not in command.operands:
        parser.error(f"{command.name} does not take {args.operands[len(names)]!r}")
    return args


def _print_overview(call: Invocation) -> None:
    out = call.out
    out.line("cowfs saves every file before it changes, so that an agent's work can be undone.")
    out.line()
    out.line("usage: cowfs [-C DIR] [--store PATH] [--json] COMMAND [OPTIONS]")
    for title, commands in GROUPS.items():
        out.line()
        out.line((title, "bold"))
        _print_commands(call, list(commands))
    out.line()
    out.line(_REFS)
    out.line("`cowfs COMMAND --help` lists a command's options; `cowfs --version` prints the version.")


def _print_commands(call: Invocation, commands: list[Command]) -> None:
    for command in commands:
        call.out.line(f"  {command.name + ' ' + command.operands:26}", command.summary)
