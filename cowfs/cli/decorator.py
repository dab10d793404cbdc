"""The `@command` decorator, which turns a function into a click command that takes -C, --store and --json."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import click
from click.shell_completion import CompletionItem

from cowfs.cli.invocation import Invocation
from cowfs.cli.options import COMMON, SETTINGS, Option

REFS = (
    "A REF is a turn (7), a step (7.2), a restore (r3), a checkpoint's name, `last`, or a time "
    "(@10m, @14:30). A..B is A through B, both included."
)


class CliCommand(click.Command):
    """A click command whose operands are declared by their usage text, such as `REF [PATH...]`.

    A name in brackets is optional, and `...` allows any number. `CMD...` stands for another program's command
    line, whose options cowfs must leave alone.
    """

    def __init__(
        self,
        handler: Callable[..., int],
        name: str,
        operands: str,
        summary: str,
        options: tuple[Option, ...],
        choices: tuple[str, ...] = (),
    ) -> None:
        self.title = name
        self.operands = operands
        self.summary = summary
        self.options = options
        self.choices = choices
        self.handler = handler
        # Every word after the first word of CMD belongs to CMD, with or without a `--`.
        self.allow_interspersed_args = not operands.startswith("CMD")
        super().__init__(
            name.rpartition(" ")[2],
            params=[
                *options,
                *COMMON,
                click.Argument(["operands"], nargs=-1, shell_complete=self._complete_operand),
            ],
            help=f"{summary[0].upper()}{summary[1:]}.\n\n{handler.__doc__ or ''}".replace("\n    ", "\n"),
            short_help=summary,
            epilog=REFS if "REF" in operands else None,
        )

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", self.operands.replace("CMD", "-- CMD")]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """The many settings come last, so that they do not bury a command's own options."""
        params = self.get_params(ctx)
        sections: dict[str, list[click.Parameter]] = {
            "Options": [param for param in params if param not in SETTINGS],
            "Settings (also COWFS_ variables, or lines of ~/.config/cowfs/config.toml)": [
                param for param in params if param in SETTINGS
            ],
        }
        for title, members in sections.items():
            if rows := [
                row
                for param in members
                if isinstance(param, click.Option) and (row := param.get_help_record(ctx))
            ]:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        call: Invocation = ctx.obj
        call.command, call.words = self.title, args
        if self.operands.startswith("REF CMD"):
            call.words = self._with_dashes(args)
        if self.allow_interspersed_args:
            call.take_common_options()
        rest = super().parse_args(ctx, list(call.words))
        operands = ctx.params["operands"]
        if not self.allow_interspersed_args:
            call.words = call.words[: len(call.words) - len(operands)]  # A `--json` after these is CMD's.
        self._require_values(ctx, call.words)
        self._check_operand_count(ctx, operands)
        return rest

    @staticmethod
    def _with_dashes(words: list[str]) -> list[str]:
        """Inserts `--` before CMD in `REF CMD...`, so that click reads our options on either side of REF but
        leaves those of CMD alone.
        """
        operands = [
            at
            for at, word in enumerate(words)
            if word[:1] != "-" and not (at and words[at - 1] in ("-C", "--store"))
        ]
        if len(operands) < 2 or "--" in words[: operands[1]]:
            return words
        return [*words[: operands[1]], "--", *words[operands[1] :]]

    def _require_values(self, ctx: click.Context, words: list[str]) -> None:
        """Refuses an option whose value is another option.

        If $S is unset in `--session $S --dry-run`, click would take `--dry-run` as the session's name, and
        the restore would really happen.
        """
        flags = {flag for option in self.options for flag in option.spellings} | {"--"}
        valued = {flag for option in self.options if not option.is_flag for flag in option.spellings}
        for word, following in pairwise(words):
            if word == "--":
                return
            if word in valued and following in flags:
                ctx.fail(f"{word} needs a value")

    def _check_operand_count(self, ctx: click.Context, operands: tuple[str, ...]) -> None:
        names = self.operands.split()
        required = [name.rstrip(".") for name in names if not name.startswith("[")]
        if missing := required[len(operands) :]:
            ctx.fail(f"{self.title} needs {' and '.join(missing)}")
        if len(operands) > len(names) and "..." not in self.operands:
            ctx.fail(f"{self.title} does not take {operands[len(names)]!r}")

    def _complete_operand(
        self, ctx: click.Context, param: click.Parameter, typed: str
    ) -> list[CompletionItem]:
        # With nothing typed, the shell's own file names are the better offer than `last` alone.
        words = self.choices or ("last",) * ("REF" in self.operands and typed.startswith("la"))
        matching = [CompletionItem(word) for word in words if word.startswith(typed)]
        return matching or [CompletionItem(typed, type="file")] * bool(self.operands and not self.choices)

    def invoke(self, ctx: click.Context) -> int:
        given = dict(ctx.params)
        operands = list(given.pop("operands"))
        return self.handler(ctx.obj, *[operands] * bool(self.operands), **given)


def command(
    name: str, operands: str, summary: str, *options: Option, **details: Any
) -> Callable[[Callable[..., int]], CliCommand]:
    """The function gets the `Invocation`, the list of operands if it takes any, and each option by name.

    It returns the exit status. Its docstring follows the summary in `--help`.
    """
    return lambda handler: CliCommand(handler, name, operands, summary, options, **details)
