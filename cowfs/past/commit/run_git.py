"""Runs git in the repository that a commit is for."""

import copy
import os
import subprocess
from collections.abc import Callable, Iterable
from typing import Self

from cowfs.errors import CowfsError

# A hook that calls cowfs would otherwise pass on the index and repository of its own git command.
_DROPPED = ("GIT_INDEX_FILE", "GIT_DIR", "GIT_WORK_TREE")
# Hooks belong to `git commit`. The commands that prepare it would run some for every temporary index.
_WITHOUT_HOOKS = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=")
_LINES_OF_A_FAILURE = 5


def records(output: bytes) -> list[str]:
    """Splits the output of a command that was given `-z`."""
    return os.fsdecode(output).split("\0")[:-1]


def as_input(lines: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{line}\0" for line in lines))


class GitRunner:
    """Runs git commands in the repository that contains a directory. Only `commit` runs hooks."""

    def __init__(self, directory: str) -> None:
        self.top = directory
        self._environment = {name: value for name, value in os.environ.items() if name not in _DROPPED}
        # The workspace is a mount, and may be only a part of a repository.
        self._environment["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
        top = self.attempt("rev-parse", "--show-toplevel")
        if top.returncode:
            cause = top.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
            raise CowfsError(
                "no_repository", f"cannot commit from {directory}: {cause}", "`git init` makes one"
            )
        self.top = os.fsdecode(top.stdout.removesuffix(b"\n"))

    def using(self, **variables: str) -> Self:
        """The same repository, with more environment variables."""
        other = copy.copy(self)
        other._environment = self._environment | variables
        return other

    def attempt(
        self, *words: str, given: bytes = b"", as_configured: bool = False
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs git with `given` as its input, whatever its exit status.

        `as_configured` leaves the settings for hooks and fsmonitor as they are.
        """
        command = ["git", *(() if as_configured else _WITHOUT_HOOKS), *words]
        try:
            return subprocess.run(
                command, cwd=self.top, env=self._environment, input=given, capture_output=True
            )
        except OSError as error:
            raise CowfsError("unavailable", f"cannot run git: {error.strerror}", "install git") from None

    def run(self, *words: str, given: bytes = b"", as_configured: bool = False) -> bytes:
        done = self.attempt(*words, given=given, as_configured=as_configured)
        if done.returncode:
            raise failure(words[0], done.stderr)
        return done.stdout

    def line(self, *words: str) -> str:
        return os.fsdecode(self.run(*words, as_configured=words[0] == "rev-parse").removesuffix(b"\n"))

    def value(self, *words: str) -> str | None:
        done = self.attempt(*words)
        return None if done.returncode else os.fsdecode(done.stdout.strip())

    def path_of(self, name: str) -> str:
        """Where the repository keeps `name`, such as `index` or `hooks`."""
        return os.path.join(self.top, self.line("rev-parse", "--git-path", name))

    def commit(self, message_file: str, on_output: Callable[[str], None]) -> None:
        """Runs `git commit` with the user's hooks and signing, and passes on each line that they print."""
        printed = []
        with subprocess.Popen(
            ["git", "commit", "--quiet", "--file", message_file],
            cwd=self.top,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            for line in process.stdout or ():
                printed.append(line)
                on_output(os.fsdecode(line.rstrip(b"\r\n")))
        if process.returncode:
            raise failure("commit", b"".join(printed) or b"a hook refused it")


def failure(command: str, printed: bytes) -> CowfsError:
    """The error to raise for a git command that failed after printing this."""
    text = printed.decode(errors="replace").strip()
    lines = text.splitlines()[-_LINES_OF_A_FAILURE:] or ["it gave no reason"]
    errors = [
        line.partition(": ")[2] for line in text.splitlines() if line.startswith(("fatal: ", "error: "))
    ]
    hint = "`git status` shows the state of the repository; no commit was made"
    if "user.email" in text:
        hint = "`git config user.name NAME` and `git config user.email ADDRESS` say who you are"
    cause = errors[0] if errors else "; ".join(lines)
    return CowfsError("busy" if ".lock'" in cause else "git_failed", f"git {command} failed: {cause}", hint)
