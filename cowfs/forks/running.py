"""Runs a command in a fork: gets its mounts from the fork server, and attaches them for the command."""

import fcntl
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple, NoReturn

import cowfs
from cowfs.errors import CowfsError
from cowfs.forks import channel
from cowfs.linux import exec, libc, namespaces
from cowfs.linux.forwarding import SignalForwarder
from cowfs.locate import find_mount, outside_git_directory
from cowfs.protocol import past_results

Stream = int | IO[bytes] | None
NO_SUCH_DIRECTORY = "no_such_directory"
_SERVER = (sys.executable, "-P", "-m", "cowfs.daemon.fork_server")


class Command(NamedTuple):
    """A command to run in a fork, with its working directory, standard streams and environment."""

    words: Sequence[str]
    directory: str
    stdin: Stream = None
    stdout: Stream = None
    stderr: Stream = None
    timeout: float | None = None
    env: Mapping[str, str] | None = None


class CommandResult(NamedTuple):
    """How a command ended."""

    status: int  # as a shell gives it
    error: CowfsError | None  # why it never started
    gaps: list[tuple[str, str]]  # each path of the base that was found to be not as it was, and why


def in_a_fork(store: str, name: str, base: past_results.OpenState, command: Command) -> CommandResult:
    """Runs the command in a fork of the store, and starts the store's fork server if there is none."""
    request = {"fork": name, "store": store, "state": {**base, "gaps": []}}
    for _ in range(3):
        # A server that has been idle may exit just as this connects.
        with _connect(f"{store}/forks") as server:
            try:
                channel.send(server, request)
                _, mounts = channel.receive(server)
            except ConnectionError:
                continue
            return _run(server, mounts, base, command, store)
    raise CowfsError("unavailable", "the fork server does not start", f"{store}/forks/server.log says why")


def in_a_temporary_fork(
    scratch: str, store: str | None, base: past_results.OpenState, command: Command
) -> CommandResult:
    """Runs the command in a new fork that has its layer in `scratch`, and a server that ends with it."""
    server, other = socket.socketpair()
    with other:
        process = _start_server(scratch, other, "temporary", None)
    with server, process:
        try:
            channel.send(server, {"fork": None, "store": store, "state": {**base, "gaps": []}})
            return _run(server, channel.receive(server)[1], base, command, None)
        except ConnectionError:
            raise _server_ended() from None
        finally:
            process.kill()


def _start_server(directory: str, sock: socket.socket, mode: str, log: Stream) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*_SERVER, directory, str(sock.fileno()), mode],
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=log,
        pass_fds=(sock.fileno(),),
        # Ctrl-C and Ctrl-Z are for the command, which needs its files until it has acted on them.
        start_new_session=True,
    )


@contextmanager
def _connect(directory: str) -> Iterator[socket.socket]:
    # A server finds the daemon through its own mount table, so each mount namespace has its own.
    name = f"{cowfs.__version__}-{os.geteuid()}-{os.stat('/proc/self/ns/mnt').st_ino}.sock"
    with socket.socket(socket.AF_UNIX) as server:
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        address = f"/proc/self/fd/{fd}/{name}"  # A socket's address has at most 107 bytes.
        try:
            if server.connect_ex(address):
                fcntl.flock(fd, fcntl.LOCK_EX)
                if server.connect_ex(address):
                    with suppress(FileNotFoundError):
                        os.unlink(address)
                    with (
                        socket.socket(socket.AF_UNIX) as listener,
                        open(f"{directory}/server.log", "ab") as log,
                    ):
                        listener.bind(address)
                        listener.listen(socket.SOMAXCONN)
                        server.connect(address)
                        _start_server(directory, listener, name, log).wait()
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)
        yield server


def _server_ended() -> CowfsError:
    message = "the process that served the fork's base has ended, so the command may have failed to read it"
    return CowfsError("unavailable", message, "run the command again")


def _run(
    server: socket.socket,
    mounts: list[int],
    base: past_results.OpenState,
    command: Command,
    store: str | None,
) -> CommandResult:
    with ExitStack() as stack:
        errors, tell = os.pipe()
        failure = stack.enter_context(open(errors, "rb"))
        signals = stack.enter_context(SignalForwarder())
        try:
            try:
                paths = [root["path"] for root in base["roots"]]
                mount = find_mount(paths[0])
                hidden = [path for path in (mount and mount.socket, store) if path]
                process = subprocess.Popen(
                    command.words,
                    stdin=command.stdin,
                    stdout=command.stdout,
                    stderr=command.stderr,
                    # A second interpreter would take longer to start than everything else does.
                    preexec_fn=lambda: _become(command, dict(zip(paths, mounts, strict=True)), hidden, tell),
                )
            finally:
                for fd in (*mounts, tell):
                    os.close(fd)
            text = failure.read()
            signals.forward_to(process)
            status = _wait(process, command)
        finally:
            ended = _detach(server)
    if ended is None:
        raise _server_ended()
    gaps = [(path, reason) for path, reason in ended["gaps"]]
    return CommandResult(status, CowfsError(**json.loads(text)) if text else None, gaps)


def _detach(server: socket.socket) -> dict[str, Any] | None:
    """Waits until the server has released the fork, so that it can be discarded or frozen at once."""
    try:
        channel.send(server, {})
        return channel.receive(server)[0]
    except ConnectionError:
        return None


def _become(command: Command, mounts: Mapping[str, int], hidden: Sequence[str], errors: int) -> NoReturn:
    """Runs in the child. It enters the fork and executes the command, or writes why not to `errors`."""
    status, program = 125, command.words[0]
    environment = os.environ if command.env is None else command.env
    try:
        _enter(mounts, hidden, command.directory)
        exec.become(list(command.words), command.directory, {}, inherited=environment)
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        hint = f"for a shell command line: `-- sh -c {shlex.quote(program)}`" * (" " in program)
        failure = CowfsError("cannot_run", f"cannot run {program}: {error.strerror}", hint)
    except CowfsError as error:
        failure = error
    with suppress(OSError):
        os.write(errors, json.dumps(failure.as_json()).encode()[:4096])
    os._exit(status)


def _enter(mounts: Mapping[str, int], hidden: Sequence[str], directory: str) -> None:
    namespaces.enter()
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        for path in sorted(mounts):
            namespaces.attach(mounts[path], path)
        if shared := outside_git_directory(*mounts):
            from cowfs.linux import binds

            # A commit would move the workspace's own branch, and every other fork would see it.
            namespaces.mount(shared, shared, namespaces.MS_BIND | namespaces.MS_REC)
            binds.make_read_only(shared)
        # The daemon's socket leads to the workspace, and the store holds the other forks.
        for path in filter(os.path.exists, hidden):
            if os.path.isdir(path):
                namespaces.mount("tmpfs", path, namespaces.MS_RDONLY, "tmpfs", "mode=0")
            else:
                namespaces.mount(os.devnull, path, namespaces.MS_BIND)
    except OSError as error:
        message = f"cannot mount the fork on {error.filename}: {error.strerror}"
        raise CowfsError("mount_failed", message, "`cowfs doctor` says what this machine lacks") from None
    try:
        os.chdir(directory)
    except OSError as error:
        message = f"cannot enter {directory} in that state: {error.strerror}"
        raise CowfsError(NO_SUCH_DIRECTORY, message, "run it from a directory that exists there") from None


def _wait(process: subprocess.Popen[bytes], command: Command) -> int:
    with ExitStack() as stack:
        stack.callback(process.wait)
        stack.callback(process.kill)
        try:
            code = process.wait(command.timeout)
        except subprocess.TimeoutExpired:
            message = f"{command.words[0]} was still running after {command.timeout:g} seconds"
            raise CowfsError("timed_out", message, "give it more time, or run fewer tests") from None
    return code if code >= 0 else 128 - code
