"""`export` and `import`: moving a history to another directory or machine as one archive."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import Option
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import counted, size
from cowfs.client import Client
from cowfs.errors import CowfsError
from cowfs.protocol.api import Exported


def _file(call: Invocation, operand: str) -> str:
    if not operand:
        raise CowfsError("usage", "the file's name is an empty string", "name a file, or `-` for a pipe")
    return os.path.join(call.directory, os.path.expanduser(operand))


@command("export", "FILE", "write the history as one archive")
def export(call: Invocation, operands: list[str]) -> int:
    """The archive holds the history and a checksum of each file, but not the files: copy those yourself,
    with nothing changing them in between. It holds deleted secrets too, and is not encrypted.

    The FILE `-` is standard output.
    """
    is_piped = operands[0] == "-"
    if is_piped and call.out.is_terminal:
        raise CowfsError(
            "usage", "an archive is binary, and is not written to a terminal", "name a file, or add a pipe"
        )
    client = call.client()
    status = client.status()
    if status["state"] == "dead":
        message = f"the cowfs daemon of {status['workspace']} is dead, and its mount hides the files"
        raise CowfsError("dead_mount", message, "`cowfs unmount` clears it; then export")
    if is_piped:
        # The archive takes standard output, so the result or error goes to standard error.
        piped, call.out = call.out, call.err
        try:
            result = _stream(client, status["store"], piped.file.buffer)
        finally:
            piped.discard_if_unwritable()
    else:
        with _replacing(_file(call, operands[0]), status["store"]) as file:
            result = _stream(client, status["store"], file)
    if (forks := result["forks_left_out"]) and not call.json:
        call.warn(f"an archive holds no forks; `cowfs adopt` any of these that you need: {', '.join(forks)}")
    if call.json:
        call.print_json(result)
    elif not is_piped or call.out.is_terminal:
        turns = counted(result["turns"], "turn")
        call.out.line(f"Exported {turns} of {result['workspace']}: {size(result['size'])}.")
    if not result["whole"] and not call.json:
        call.warn("the store is damaged, so the archive is incomplete: `cowfs check` names the damage")
    return 0 if result["whole"] else 4


@contextlib.contextmanager
def _replacing(path: str, store: str) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` once the archive is complete.

    Only an archive is ever overwritten.
    """
    from cowfs.upkeep.archive.file_format import NAME

    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as device:
            yield device
        return
    path = os.path.realpath(path)
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as old:
        if not NAME.startswith(old.read(len(NAME))):
            raise CowfsError("usage", f"{path} exists, and is no archive", "name another file, or remove it")
    if not os.path.isdir(folder := os.path.dirname(path)) or folder == store:
        cause = "is the store" if folder == store else "is no directory"
        raise CowfsError("unavailable", f"cannot write {path}: {folder} {cause}", "name a file elsewhere")
    fd, partial = tempfile.mkstemp(prefix=".cowfs-export-", dir=folder)
    try:
        with open(fd, "wb") as file:
            yield file
            file.flush()
            os.fsync(fd)
        os.rename(partial, path)
    except BaseException:
        os.unlink(partial)
        raise


def _stream(client: Client, store: str, sink: IO[bytes]) -> Exported:
    """Copies the archive into `sink` through a pipe.

    The daemon never writes the file itself, because it may lie inside the daemon's own mount.
    """

    def copy() -> None:
        with open(reading, "rb", buffering=0) as pipe:
            shutil.copyfileobj(pipe, sink, 1 << 20)
        sink.flush()

    info = os.fstat(sink.fileno())
    # Keep a write end open during the call. Otherwise the reader would see end of file before the daemon has
    # opened its own.
    with _pipe(store) as (name, reading, until_the_call_ends), ThreadPoolExecutor(1) as pool:
        copying = pool.submit(copy)
        try:
            inode = info.st_ino if stat.S_ISREG(info.st_mode) else None
            result: Exported = client.call("export", {"pipe": name, "output_inode": inode})
        finally:
            os.close(until_the_call_ends)
            client.close()
            copying.result()  # If the output failed, that is why the call did.
    return result


@contextlib.contextmanager
def _pipe(store: str) -> Iterator[tuple[str | int, int, int]]:
    """Yields the name or descriptor by which the daemon opens the pipe, then the read end and the write end.

    The caller closes both ends.
    """
    if not os.access(store, os.W_OK):  # It is root's.
        reading, writing = os.pipe()
        yield writing, reading, writing
        return
    name = f"export.{os.urandom(8).hex()}"
    os.mkfifo(f"{store}/{name}", 0o600)
    try:
        if os.geteuid() == 0:
            os.chown(f"{store}/{name}", os.stat(store).st_uid, -1)
        reading = os.open(f"{store}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(reading, True)
        yield name, reading, os.open(f"{store}/{name}", os.O_WRONLY)
    finally:
        os.unlink(f"{store}/{name}")


@command(
    "import",
    "FILE",
    "attach an archive to a copy of its tree",
    Option("--also", "DIR", "a copy of a further root, at the same relative place", multiple=True),
    Option("--force", "", "accept a tree that differs; those paths count as changed underneath"),
)
def import_(call: Invocation, operands: list[str], also: list[str] | None, force: bool) -> int:
    """Run it at the top of the copy, which must be unmounted and have no history. Every file is checked
    against the archive, and none is changed. The FILE `-` is standard input.
    """
    from cowfs.daemon.import_archive import import_history

    if operands[0] == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise CowfsError("usage", "there is no archive on standard input", "name a file, or add a pipe")
    roots = [os.path.realpath(_file(call, path)) for path in also or ()]
    with sys.stdin.buffer if operands[0] == "-" else open(_file(call, operands[0]), "rb") as source:
        result = import_history(source, call.directory, call.store, roots, force)
    if call.json:
        call.print_json(result)
        return 0
    out = call.out
    out.line(f"Imported {counted(result['turns'], 'turn')} from {result['exported_from']}.")
    lists.print_problems(out, "differs", "yellow", result["mismatches"], everything=True)
    if more := result["mismatches_total"] - len(result["mismatches"]):
        out.line((f"  ... and {more:,} more", "dim"))
    for root in result["detached_roots"]:
        out.labelled("warning", "yellow", f"changes in {root} cannot be undone here: --also did not name it")
    call.hint("`cowfs log` lists them; `cowfs mount` or `cowfs run` records more", out)
    return 0
