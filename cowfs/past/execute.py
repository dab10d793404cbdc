"""Runs a command in a past state, at the workspace's own path, and throws its writes away."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from stat import S_ISDIR
from typing import IO, NamedTuple

from cowfs.errors import CowfsError
from cowfs.locate import is_within
from cowfs.past.state import PastState
from cowfs.protocol import past_results

Stream = int | IO[bytes] | None
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
_SURVEYED_ENTRIES = 2000
_SURVEY_QUESTIONS = 8


@dataclass(frozen=True)
class Command:
    """A command to run in a past state, with its working directory and standard streams."""

    words: Sequence[str]
    directory: str
    stdin: Stream = None
    stdout: Stream = None
    stderr: Stream = None
    timeout: float | None = None


class CommandResult(NamedTuple):
    """How a command ended."""

    status: int  # as a shell gives it
    error: CowfsError | None  # why it never started


def run(client: past_results.Service, state: PastState, command: Command) -> CommandResult:
    """Runs the command in `state`, and adds the gaps that it meets to `state.gaps`."""
    if not command.words:
        raise CowfsError("usage", "there is no command to run", "give it after `--`")
    roots = [root["path"] for root in state.description["roots"]]
    with ExitStack() as stack:
        scratch = stack.enter_context(_scratch(roots))
        met = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
        errors, tell = os.pipe()
        failure = stack.enter_context(open(errors, "rb"))
        one, other = socket.socketpair()
        with one, other, open(tell, "wb"):
            server = stack.enter_context(_state_server(client, state, one.fileno(), met))
            job: dict[str, object] = {"scratch": scratch, "roots": roots, "directory": command.directory}
            job |= {"channel": other.fileno(), "errors": tell}
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cowfs.past.exec_child", json.dumps(job), *command.words],
                cwd="/",
                stdin=command.stdin,
                stdout=command.stdout,
                stderr=command.stderr,
                pass_fds=(other.fileno(), tell),
            )
        status = _wait(process, command)
        if server.poll():
            message = f"the process that served the past ended with status {server.returncode}"
            raise CowfsError("unavailable", message, "`cowfs checkout REF DIR` needs no such process")
        met.seek(0)
        state.gaps.update((tuple(json.loads(line)), None) for line in met if line.endswith(b"\n"))
        text = failure.read()
        return CommandResult(status, CowfsError(**json.loads(text)) if text else None)


@contextmanager
def _scratch(roots: Sequence[str]) -> Iterator[str]:
    """A temporary directory for the command's writes.

    It must lie outside every root, or the writes would be recorded. /tmp is often in memory, so /var/tmp is
    preferred.
    """
    places = filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm"))
    for place in map(os.path.realpath, places):
        if os.access(place, os.W_OK) and not any(is_within(place, root) for root in roots):
            with tempfile.TemporaryDirectory(prefix="cowfs-", dir=place, ignore_cleanup_errors=True) as found:
                yield found
                return
    raise CowfsError("unavailable", "there is nowhere to put the command's writes", "set TMPDIR")


@contextmanager
def _state_server(
    client: past_results.Service, state: PastState, channel: int, met: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts the process that serves the state over FUSE. It writes each gap that it meets to `met`."""
    job = {"directory": client.directory, "store": client.store, "state": {**state.description, "gaps": []}}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "cowfs.daemon.past_process", str(channel)],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=met,
        pass_fds=(channel,),
        # Ctrl-C and Ctrl-Z are for the command, which needs its files until it has acted on them.
        start_new_session=True,
    ) as server:
        try:
            assert server.stdin is not None
            with server.stdin:
                server.stdin.write(json.dumps(job).encode())
            yield server
        finally:
            server.kill()


def _wait(process: subprocess.Popen[bytes], command: Command) -> int:
    with ExitStack() as stack:
        stack.callback(process.wait)
        stack.callback(process.kill)
        if threading.current_thread() is threading.main_thread():
            for number in (*_PASSED_ON, *_FROM_THE_TERMINAL):
                previous = signal.signal(number, lambda received, _: _pass_on(process, received))
                stack.callback(signal.signal, number, previous)
        try:
            code = process.wait(command.timeout)
        except subprocess.TimeoutExpired:
            message = f"{command.words[0]} was still running after {command.timeout:g} seconds"
            raise CowfsError("timed_out", message, "give it more time, or run fewer tests") from None
    return code if code >= 0 else 128 - code


def _pass_on(process: subprocess.Popen[bytes], number: int) -> None:
    """Forwards a signal to the command, unless the terminal already sent it to the whole foreground group."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if number in _FROM_THE_TERMINAL and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return
    process.send_signal(number)


def find_unmounted_changes(state: PastState) -> None:
    """Looks near the top of the tree for changes made while unmounted. Deeper ones are found when read."""
    waiting, seen, questions = list(state.ask([b""])), 0, 0
    for directory in waiting:
        if seen > _SURVEYED_ENTRIES or questions > _SURVEY_QUESTIONS:
            return
        if directory.info.st_size > 64 * _SURVEYED_ENTRIES:
            continue
        settled, unsure = state.listing(directory)
        state.note(directory.path, directory.doubt)
        entries = [*settled, *state.ask(unsure[:_SURVEYED_ENTRIES])]
        seen, questions = seen + len(entries), questions + bool(unsure)
        for entry in entries:
            state.note(entry.path, entry.doubt)
        waiting += (entry for entry in entries if S_ISDIR(entry.info.st_mode))


def execute(
    client: past_results.Service, ref: int | str, after: bool, command: Command
) -> past_results.Executed:
    with PastState.of(client, ref, after, assess=True) as state:
        if state.description["was_unmounted"]:
            find_unmounted_changes(state)
        status, error = run(client, state, command)
        if error and status == 125:
            raise error
        result: past_results.Executed = {
            "status": status,
            "state": state.description["title"],
            "gaps": state.problems(),
        }
        if error:
            result["error"] = error.as_json()
        return result
