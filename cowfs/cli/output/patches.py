"""Prints patches and file contents: byte for byte into a pipe, and paged and coloured on a terminal."""

import base64
import codecs
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO, cast

from cowfs.cli.invocation import Invocation
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import counted, size
from cowfs.cli.output.terminal import Stream, visible
from cowfs.protocol import api

FILES_PER_PAGE = 2000
_BAR_WIDTH = 30
INCOMPLETE = 4


def exit_code(files: Sequence[api.FileDiff]) -> int:
    """Returns the exit status for a patch that has been printed: 4 if it lacks some changes.

    A hidden secret file counts as lacking only if standard output is a regular file, which may be applied
    later. On a terminal, or in a pipe to `less` or `grep`, it is only a warning.
    """
    omitted = [file for file in files if "omitted" in file]
    if not all(file.get("secret") for file in omitted):
        return INCOMPLETE
    return INCOMPLETE if omitted and os.path.isfile("/proc/self/fd/1") else 0


def print_diff(call: Invocation, out: Stream, params: dict[str, object]) -> None:
    """Prints a diff for a person to read, as in `log -p`. Binary files are only named."""
    client = call.client()
    params = params | {"binary": False, "fold": out.is_terminal, "limit": FILES_PER_PAGE}
    first: api.Diff = client.call("diff", params)
    for page in client.diff_pages(first, params):
        print_patch(out, page["patch"])
    lists.print_collapsed(out, first["folded"], "Not shown: ")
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
    lists.print_collapsed(out, folded, " Not counted: ")
    added, removed = sum(file["added"] for file in files), sum(file["removed"] for file in files)
    out.line(f" {counted(len(files), 'file')} changed, {counted(added, 'line')} added, {removed:,} removed")


@contextmanager
def pager(out: Stream) -> Iterator[Stream]:
    command = os.environ.get("PAGER", "less" if shutil.which("less") else "")
    if not out.is_terminal or not command:
        yield out
        return
    out.flush()
    # The pager runs in `/`: the current directory may have been deleted, or would keep the mount busy.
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


def print_contents(call: Invocation, pages: Iterable[bytes]) -> None:
    """Exact bytes into a pipe or file; on a terminal, text with its control characters spelled out."""
    if call.json:
        data = b"".join(pages)
        call.print_json(api.Bytes(data=base64.b64encode(data).decode(), size=len(data), eof=True))
        return
    if call.out.is_terminal:
        texts = codecs.iterdecode(pages, "utf-8", "surrogateescape")
        pages = (visible(text.replace("\r\n", "\n"), keep="\n\t").encode() for text in texts)
    for page in pages:
        call.out.write(page)
