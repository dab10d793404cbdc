"""`Invocation`, the state that every command starts from.

The hook imports this module, so it imports little.
"""

from __future__ import annotations

import os
import sys

from cowfs.cli.output.terminal import Stream
from cowfs.errors import CowfsError
from cowfs.locate import current_directory, find_mount, is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cowfs.client import Client


def take_option(words: list[str], flag: str) -> str | None:
    """Removes `FLAG VALUE`, `--flag=VALUE` or `-fVALUE` from the front of `words` and returns the value."""
    joined = flag + "=" if flag.startswith("--") else flag
    if words[0] == flag:
        if len(words) == 1:
            raise CowfsError("usage", f"{flag} needs a value", "`cowfs --help` lists the options")
        del words[0]
        return words.pop(0)
    return words.pop(0).removeprefix(joined) if words[0].startswith(joined) else None


def absolute(path: str) -> str:
    """A path from the command line. A shell leaves the `~` of `--flag=~/x` as it is."""
    path = os.path.expanduser(path)
    return os.path.normpath(path if os.path.isabs(path) else os.path.join(current_directory(), path))


class Invocation:
    """One run of the `cowfs` command: its arguments, its directory and store, and its output streams."""

    def __init__(self, argv: list[str]) -> None:
        self.words = list(argv)
        self.command = ""
        self.json = False
        self.store: str | None = None
        self.out = Stream(sys.stdout)
        self.err = Stream(sys.stderr)
        # The expiry notice that this command has printed, so that it is not printed twice.
        self.expiry_notice = ""
        self._named_directory: str | None = None

    def take_command(self) -> None:
        while self.words and self.take_common_option(self.words):
            pass
        if self.words:
            self.command = self.words.pop(0)

    def take_common_options(self) -> None:
        """Takes `-C`, `--store` and `--json` from anywhere before `--`."""
        others = []
        while self.words and self.words[0] != "--":
            if not self.take_common_option(self.words):
                others.append(self.words.pop(0))
        self.words = others + self.words

    def take_common_option(self, words: list[str]) -> bool:
        if words[0] == "--json":
            self.json = True
            del words[0]
        elif (directory := take_option(words, "-C")) is not None:
            self.enter(directory)
        elif (store := take_option(words, "--store")) is not None:
            self.use_store(store)
        else:
            return False
        return True

    def enter(self, directory: str) -> None:
        # An unset variable in `-C "$DIR"` must not send an undo to the current directory.
        if not directory:
            raise CowfsError("usage", "the directory is an empty string", "`.` names the current one")
        self._named_directory = os.path.join(self._named_directory or "", os.path.expanduser(directory))

    def use_store(self, store: str) -> None:
        if not store:
            raise CowfsError("usage", "--store is an empty string", "leave it out for the default store")
        self.store = absolute(store)

    @property
    def directory(self) -> str:
        """The real path of `-C`, or of the current directory, which may have been deleted."""
        named = self._named_directory
        if named is None:
            return current_directory()
        path = os.path.realpath(named if os.path.isabs(named) else os.path.join(current_directory(), named))
        try:
            os.stat(path + "/")
        except (FileNotFoundError, NotADirectoryError) as error:
            cause = "no such directory" if isinstance(error, FileNotFoundError) else "not a directory"
            self._named_directory = None
            raise CowfsError(
                "no_workspace", f"{named}: {cause}", "name the workspace, or a directory inside it"
            ) from None
        except OSError:
            pass  # A dead mount answers ENOTCONN, and the commands know what to do about it.
        return path

    def client(self) -> Client:
        from cowfs.cli.roots import DisplayClient
        from cowfs.client import Client
        from cowfs.text.notices import interruption

        directory = self.directory
        # The turn to be undone may have deleted the user's current directory, so use its nearest parent.
        while not find_mount(directory) and not os.path.isdir(directory):
            directory = os.path.dirname(directory)
        store = self.store or self._store_further_up(directory)
        client = (Client if self.json else DisplayClient)(directory, store=store)
        client.on_interrupted = lambda restore: self.warn(interruption(restore))
        client.on_expiry_notice = self._warn_of_expiry
        return client

    def _store_further_up(self, directory: str) -> str | None:
        is_chosen = self._named_directory is not None or os.environ.get("COWFS_STORE")
        if is_chosen or self.command == "run" or find_mount(directory):
            return None
        from cowfs.store import nested

        if history := nested.newer_than_the_nearest(directory):
            if not self.json:
                self.warn(
                    f"this uses the history of {history.workspace}, which is newer than the nearest one"
                )
            return history.store
        return None

    def _warn_of_expiry(self, text: str) -> None:
        self.expiry_notice = text
        self.warn(self.pastable(text))

    def path(self, argument: str) -> str:
        """A PATH argument, made absolute. It may name a symlink, so its last part is not resolved."""
        if not argument:
            raise CowfsError("usage", "a path is an empty string", "`.` names the current directory")
        directory = self.directory
        if argument.startswith("~/") and not os.path.lexists(os.path.join(directory, "~")):
            # Hints print a path such as '~/.bashrc' in quotes, so the shell has not expanded it.
            argument = os.path.expanduser(argument)
        written = os.path.normpath(os.path.join(directory, argument))
        parent, name = os.path.split(written)
        resolved = os.path.join(os.path.realpath(parent), name)
        mount = find_mount(directory)
        workspace = mount.workspace if mount else directory
        if is_within(resolved, workspace):
            return resolved
        # A turn may have replaced the parent with a symlink that leads out of the workspace.
        if is_within(written, workspace):
            return written
        return workspace if os.path.realpath(written) == workspace else resolved

    def print_json(self, result: object) -> None:
        self.out.json(result)

    def pastable(self, text: str) -> str:
        """Adds this call's `-C` and `--store` to each `cowfs ...` command in `text`, so that the user can
        paste the command and reach the same workspace.
        """
        from cowfs.cli.output.phrases import shell_word

        options = [("-C", self._named_directory), ("--store", self.store)]
        prefix = "".join(f"{flag} {shell_word(value)} " for flag, value in options if value)
        return text if "`cowfs -C " in text else text.replace("`cowfs ", f"`cowfs {prefix}")

    def hint(self, text: str, stream: Stream | None = None) -> None:
        self.out.flush()
        (stream or self.err).labelled("hint", "cyan", self.pastable(text))

    def warn(self, text: str) -> None:
        self.out.flush()
        self.err.labelled("warning", "yellow", text)

    def report(self, error: CowfsError) -> None:
        unparsed = self.words[: self.words.index("--")] if "--" in self.words else self.words
        # A harness parses the standard output of `hook` and `mcp`, so their errors never go there.
        if (self.json or "--json" in unparsed) and self.command not in ("hook", "mcp"):
            self.print_json({"error": error.as_json()})
            return
        self.out.flush()
        self.err.labelled("error", "red", error.message)
        if error.hint:
            self.hint(error.hint)
