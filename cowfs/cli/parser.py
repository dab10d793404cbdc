"""The root of click's command tree. It reports click's usage errors as `CowfsError`, like any other."""

import click

from cowfs import __version__
from cowfs.cli.command_table import COMMANDS, GROUPS
from cowfs.cli.decorator import REFS
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import COMMON
from cowfs.errors import CowfsError

_INTRODUCTION = """cowfs saves every file before it changes, so that an agent's work can be undone.

\b
  cowfs enable          record this project from now on, or
  cowfs run -- CMD      record just one command
  cowfs log             see what happened
  cowfs undo            take the last of it back

A workspace is a directory that cowfs records. A turn is what an agent did for one prompt, or what one `run`
did, and a step is a part of one. The store is where the history is kept.
"""
# The names that other tools use for our commands, for "did you mean". A match by spelling alone would suggest
# `events` for `revert`.
_OTHER_WORDS = {
    word: command
    for command, words in {
        "undo": "revert rollback roll-back rewind back reset recover undelete unrm oops",
        "log": "history list ls turns",
        "enable": "init start on protect",
        "disable": "off",
        "unmount": "stop",
        "checkpoint": "snapshot save tag",
        "gc": "prune clean",
        "check": "fsck verify",
        "status": "info",
        "quarantine list": "trash",
        "quarantine purge": "purge",
        "ui": "web gui",
        "--version": "version",
    }.items()
    for word in words.split()
}


class _Group(click.Group):
    """The commands whose names start with `prefix`."""

    prefix = ""

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = [name.removeprefix(self.prefix) for name in COMMANDS if name.startswith(self.prefix)]
        return list(dict.fromkeys(name.split()[0] for name in names))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or COMMANDS.get(self.prefix + cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and not self.get_command(ctx, args[0]):
            raise _unknown_command(self.prefix + args[0])
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in GROUPS.items():
            if commands := [COMMANDS[name] for name in names if name.startswith(self.prefix)]:
                with formatter.section("Commands" if self.prefix else title):
                    formatter.write_dl([(f"{c.title + ' ' + c.operands:24}", c.summary) for c in commands])


class _Quarantine(_Group):
    """The `quarantine` group, in which a missing subcommand means `list`."""

    prefix = "quarantine "

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing and args not in (["-h"], ["--help"]):
            call: Invocation = ctx.obj
            call.words = args
            call.take_common_options()
            has_action = call.words and not call.words[0].startswith("-")
            args = call.words if has_action else ["list", *call.words]
        return super().parse_args(ctx, args)


ROOT = _Group(
    "cowfs",
    commands=[_Quarantine("quarantine", help="See, bring back or erase the files that restores displaced.")],
    params=[*COMMON, click.Option(["--version", "-V"], is_flag=True, help="print the version")],
    help=_INTRODUCTION,
    epilog=f"{REFS}\n\n`cowfs COMMAND --help` lists a command's options.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def dispatch(call: Invocation) -> int:
    if call.command in ("--version", "-V"):
        return _print_version(call)
    if call.command == "help":
        from cowfs.cli import main

        return main([*call.words, "--help"])
    if not (call.command or call.json):
        click.echo(ROOT.get_help(click.Context(ROOT, info_name="cowfs", **ROOT.context_settings)))
        return 2
    if not call.command or (call.command.startswith("-") and call.command not in ("-h", "--help")):
        message = f"a command has to come before {call.command}" if call.command else "no command"
        raise CowfsError("usage", message, "`cowfs --help` lists the commands")
    # Not `ROOT.main`, which has exit codes of its own for an interrupt and a closed pipe.
    try:
        with ROOT.make_context("cowfs", [call.command, *call.words], obj=call) as ctx:
            status: int = ROOT.invoke(ctx)
            return status
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        hint = f"`cowfs {call.command} --help` lists what it takes"
        raise CowfsError("usage", error.format_message(), hint) from None


def _print_version(call: Invocation) -> int:
    call.take_common_options()
    if call.json:
        call.print_json({"version": __version__})
    else:
        call.out.line(f"cowfs {__version__}")
    return 0


def _unknown_command(name: str) -> CowfsError:
    import difflib

    meanings = {word: word for word in COMMANDS} | _OTHER_WORDS
    close = [meanings[word] for word in difflib.get_close_matches(name.lower(), meanings, n=1)]
    hint = f"did you mean `cowfs {close[0]}`?" if close else "`cowfs --help` lists the commands"
    return CowfsError("usage", f"there is no command {name!r}", hint)
