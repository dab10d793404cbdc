"""`diff`, and the patch of a dry run: exact into a pipe, paged and coloured on a terminal."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO, cast

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import ALL, NO_IGNORED, SECRETS, Option
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import counted, size
from cowfs.cli.output.terminal import Stream
from cowfs.cli.refs import ref_and_paths, with_any_ref
from cowfs.client import join_diff
from cowfs.protocol import api

_FILES_PER_PAGE = 2000
_BAR_WIDTH = 30
_INCOMPLETE = 4


@command(
    "diff",
    "[REF] [PATH...]",
    "show what a turn, a step or a range changed, as a patch for `git apply`",
    Option("--stat", "", "count the changed lines of each file"),
    Option("--session", "NAME", "all that this session changed, or its part of REF"),
    NO_IGNORED,
    SECRETS,
    ALL,
)
def diff(
    call: Invocation,
    operands: list[str],
    stat: bool,
    session: str | None,
    no_ignored: bool,
    secrets: bool,
    everything: bool,
) -> int:
    """Where others changed a file in between, the patch holds only this work's lines, or warns.

    It exits with 4, and names them, if the patch lacks some changes.
    """
    for_a_person = not call.json and (call.out.is_terminal or stat)
    options = {
        "stat": stat,
        "session": session,
        "no_ignored": no_ignored or None,
        "secrets": secrets,
        "binary": not for_a_person,
        "fold": for_a_person and not everything,
        "limit": _FILES_PER_PAGE,
    }
    client = call.client()
    with ref_and_paths(call, with_any_ref(call, operands) if session else operands) as params:
        first: api.Diff = client.call("diff", params | options)
    pages = client.diff_pages(first, params | options)
    files: list[api.FileDiff] = []
    if call.json:
        call.print_json(whole := join_diff(pages))
        return _INCOMPLETE if whole["outcome"] == "partial" else 0
    if stat:
        whole = join_diff(pages)
        with pager(call.out) as out:
            print_stat(out, whole["files"], whole["folded"], whole["total"])
        warn_of_omissions(call, [file for file in whole["files"] if "shared" in file])
        return 0
    if first["total"] or first["folded"]:
        with pager(call.out) as out:
            for page in pages:
                print_patch(out, page["patch"])
                files += page["files"]
            if for_a_person:
                lists.print_folded(out, first["folded"], "Not shown: ")
        warn_of_omissions(call, files)
    elif for_a_person and not first["gaps"]:
        call.out.line("No changes.")
    for gap in first["gaps"]:
        named = f", such as {gap['paths'][0]}" if gap["paths"] else ""
        call.warn(f"the patch leaves out {counted(gap['count'], 'path')}{named}: {gap['reason']}")
    return _INCOMPLETE if first["gaps"] else exit_code(files)


def exit_code(files: Sequence[api.FileDiff]) -> int:
    """For a patch that has been printed.

    A secret that is hidden from a reader, on a terminal or in a pipe to `less` or `grep`, is only warned of.
    """
    omitted = [file for file in files if "omitted" in file]
    if not all(file.get("secret") for file in omitted):
        return _INCOMPLETE
    return _INCOMPLETE if omitted and os.path.isfile("/proc/self/fd/1") else 0


def print_diff(call: Invocation, out: Stream, params: dict[str, object]) -> None:
    """For reading, as `log -p` does: binaries are only named."""
    client = call.client()
    params = params | {"binary": False, "fold": out.is_terminal, "limit": _FILES_PER_PAGE}
    first: api.Diff = client.call("diff", params)
    for page in client.diff_pages(first, params):
        print_patch(out, page["patch"])
    lists.print_folded(out, first["folded"], "Not shown: ")
    out.line()


def print_patch(out: Stream, patch: str) -> None:
    if not out.is_terminal:
        out.write(patch.encode("utf-8", "surrogateescape"))
        return
    in_header = False
    for line in patch.split("\n")[:-1]:
        if line.startswith(("diff --git ", "@@")):
            in_header = line.startswith("diff")
        style = "bold" if in_header else {"@": "cyan", "+": "green", "-": "red"}.get(line[:1], "")
        out.line((line, style), keep="\t")


def warn_of_omissions(call: Invocation, files: Sequence[api.FileDiff]) -> None:
    for file in [file for file in files if "shared" in file][: lists.SHORT_LIST]:
        call.warn(f"{file['path']}: {file['shared']}")
    omitted = [file for file in files if "omitted" in file]
    for file in omitted[: lists.SHORT_LIST]:
        call.warn(f"the patch leaves out {file['path']}: {file['omitted']}")
    if len(omitted) > lists.SHORT_LIST:
        call.warn(f"it leaves out {len(omitted) - lists.SHORT_LIST:,} more (--json lists them)")


def _stat_name(file: api.FileDiff) -> str:
    name = f"{file['from']} -> {file['path']}" if "from" in file else file["path"]
    return name + " (replaced)" * file.get("replaced", False) + " (moved)" * ("to" in file)


def print_stat(out: Stream, files: Sequence[api.FileDiff], folded: Sequence[api.Folded], total: int) -> None:
    most = max((file["added"] + file["removed"] for file in files), default=0)
    scale = max(most, _BAR_WIDTH)
    names = [_stat_name(file) for file in files]
    width = min(max(map(len, names), default=0), 50)
    for name, file in zip(names, files, strict=True):
        lead = f" {name:{width}} | "
        lines = file["added"] + file["removed"]
        if "omitted" in file:
            out.line(lead, (file["omitted"], "dim"))
        elif file["binary"]:
            out.line(lead, f"binary, {size(file.get('old_size', 0))} -> {size(file.get('new_size', 0))}")
        elif not lines:
            out.line(lead, (file["kind"], "dim"))
        else:
            plus, minus = (-(-count * _BAR_WIDTH // scale) for count in (file["added"], file["removed"]))
            out.line(lead, f"{lines:{len(str(most))}} ", ("+" * plus, "green"), ("-" * minus, "red"))
    if total > len(files):
        out.line((f" ... and {total - len(files):,} more, not counted", "dim"))
    lists.print_folded(out, folded, " Not counted: ")
    added, removed = sum(file["added"] for file in files), sum(file["removed"] for file in files)
    out.line(f" {counted(len(files), 'file')} changed, {counted(added, 'line')} added, {removed:,} removed")


@contextmanager
def pager(out: Stream) -> Iterator[Stream]:
    command = os.environ.get("PAGER", "less" if shutil.which("less") else "")
    if not out.is_terminal or not command:
        yield out
        return
    out.flush()
    # The pager may stand in no directory that a later unmount would find busy, or that is gone.
    pager = subprocess.Popen(
        command, shell=True, stdin=subprocess.PIPE, text=True, cwd="/", env={"LESS": "FRX", **os.environ}
    )
    paged = Stream(cast(TextIO, pager.stdin))
    paged.is_terminal, paged.coloured = True, out.coloured
    # Ctrl-C belongs to the pager; leaving before it does would leave the terminal in its raw mode.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with suppress(BrokenPipeError):
            yield paged
    finally:
        with suppress(BrokenPipeError):
            paged.file.close()
        pager.wait()
        signal.signal(signal.SIGINT, handler)
