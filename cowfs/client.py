"""`Client`, the Python API.

It calls the daemon, or runs the same methods in this process if nothing is mounted.
"""

import base64
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, Self, TypedDict, Unpack, cast

import cowfs
from cowfs.errors import CowfsError
from cowfs.locate import current_directory
from cowfs.protocol import api, fork_results, past_results
from cowfs.protocol.connection import Connection, connect
from cowfs.protocol.events import Events
from cowfs.protocol.version import require_same_version
from cowfs.text import times

if TYPE_CHECKING:
    from cowfs.command_turn import Ran, RunOptions

Ref = int | str
File = int | IO[bytes] | None
OnProgress = Callable[[int, int], None]
Unmounted = Callable[[str, str | None, str, dict[str, Any], OnProgress | None], Any]
_NEED_A_MOUNT = frozenset({"begin", "step", "end", "run", "events", "whoami", "unmount"})


class PageOptions(TypedDict, total=False):
    fold: bool
    offset: int
    limit: int


class ShowOptions(PageOptions, total=False):
    fork: str
    session: str
    no_ignored: bool
    mark_ignored: bool
    secrets: bool


class DiffOptions(ShowOptions, total=False):
    stat: bool
    hunks: bool
    contents: bool
    names: bool
    no_undone: bool
    binary: bool
    max_bytes: int


class RestoreOptions(PageOptions, total=False):
    dry_run: bool
    patch: bool
    hunks: bool
    secrets: bool
    max_bytes: int
    merge: bool
    skip_conflicts: bool
    force: bool
    even_if_busy: bool
    keep_times: bool
    expect: str
    agent: str


def join_diff(pages: Iterator[api.Diff]) -> api.Diff:
    every = list(pages)
    return {
        **every[0],
        "outcome": "partial" if any(page["outcome"] == "partial" for page in every) else "done",
        "patch": "".join(page["patch"] for page in every),
        "files": [file for page in every for file in page["files"]],
        "next": None,
    }


class Client:
    """Talks to the workspace that holds `directory`. Failures raise `CowfsError`; a conflict is a result."""

    def __init__(
        self,
        directory: str | os.PathLike[str] = ".",
        *,
        store: str | os.PathLike[str] | None = None,
        session: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self.directory = os.path.realpath(
            directory if os.path.isabs(directory) else os.path.join(current_directory(), directory)
        )
        self.store = os.path.abspath(store) if store else None
        self.session = session
        # Called with each restore that was interrupted and has not been reported yet.
        self.on_interrupted: Callable[[api.Restore], None] | None = None
        # Shows the person which originals are about to expire. They are kept until that has been done.
        self.on_expiry_notice: Callable[[str], None] | None = None
        # Only the first daemon is checked: a turn that is open during an upgrade must still be ended.
        self._has_checked_version = False
        self._timeout = timeout
        self._connection: Connection | None = None
        self._one_call_at_a_time = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        if connection := getattr(self, "_connection", None):
            self._connection = None
            connection.close()

    def call(
        self, method: str, params: Mapping[str, object] | None = None, on_progress: OnProgress | None = None
    ) -> Any:
        """Calls any method of the protocol. Parameters that are None are left out."""
        given = {name: value for name, value in (params or {}).items() if value is not None}
        for name in ("ref", "good", "bad"):
            if "@" in str(given.get(name)):
                given[name] = times.in_my_zone(str(given[name]), time.time())
        if isinstance(since := given.get("since"), str):
            given["since"] = times.parse("@" + since.removeprefix("@"), time.time())
        if on_progress:
            given["progress"] = True
        if method in ("undo", "redo"):
            given.setdefault("directory", self.directory)
        result = self._call(method, given, on_progress)
        if self.on_interrupted and isinstance(result, dict):
            for restore in result.get("interrupted", ()):
                self.on_interrupted(restore)
        if self.on_expiry_notice and isinstance(result, dict) and (notice := result.get("expiry_notice")):
            self.on_expiry_notice(notice["text"])
            with suppress(CowfsError):  # The call itself has succeeded, and the notice will come again.
                self._call("noticed", {"through": notice["through"]}, None)
        return result

    def _call(self, method: str, given: dict[str, Any], on_progress: OnProgress | None) -> Any:
        with self._one_call_at_a_time:
            try:
                return self._ask_the_daemon(method, given, on_progress)
            except CowfsError as error:
                if error.code not in ("not_mounted", "dead_mount") or method in _NEED_A_MOUNT:
                    raise
            import pkgutil

            serve: Unmounted = pkgutil.resolve_name(cowfs.SERVES_UNMOUNTED)
            return serve(self.directory, self.store, method, given, on_progress)

    def _ask_the_daemon(
        self, method: str, params: Mapping[str, object], on_progress: OnProgress | None, tries: int = 3
    ) -> Any:
        if self._connection and self._connection.was_closed():
            self.close()
        connection = self._connection = self._connection or connect(self.directory, self._timeout)
        try:
            if not self._has_checked_version:
                require_same_version(connection)
                self._has_checked_version = True
            return connection.call(method, params, on_progress)
        except CowfsError as error:
            if error.code in ("disconnected", "not_mounted"):
                self.close()
            if error.code != "disconnected" or not connection.left_unread or tries == 1:
                raise
        except BaseException:
            self.close()  # A reply still on its way would be taken for the next call's.
            raise
        return self._ask_the_daemon(method, params, on_progress, tries - 1)

    def begin(
        self, label: str = "", *, pid: int | None = None, key: str | None = None, env: str | None = None
    ) -> api.Turn:
        """Sessions that share a `pid` each need an `env`, a `NAME=value` that their commands are given."""
        params = {"label": label, "session": self.session, "pid": pid, "key": key, "env": env}
        return cast(api.Turn, self.call("begin", params))

    def begin_step(self, label: str = "", *, pid: int | None = None, key: str | None = None) -> api.Step:
        params = {"label": label, "session": self.session, "pid": pid, "key": key}
        return cast(api.Step, self.call("step", params))

    def end(self, ref: Ref | None = None) -> api.Ended:
        return cast(api.Ended, self.call("end", {"session": self.session, "ref": ref}))

    @contextmanager
    def turn(self, label: str = "", *, pid: int | None = None, env: str | None = None) -> Iterator[api.Turn]:
        turn = self.begin(label, pid=pid, env=env)
        try:
            yield turn
        finally:
            self.end(turn["id"])

    @contextmanager
    def step(self, label: str = "", *, pid: int | None = None) -> Iterator[api.Step]:
        step = self.begin_step(label, pid=pid, key=os.urandom(8).hex())
        try:
            yield step
        finally:
            self.end(step["id"])

    def run(self, command: Sequence[str], **options: "Unpack[RunOptions]") -> "Ran":
        """Runs the command in this client's directory as one turn, and returns its status and changes."""
        from cowfs import command_turn

        connect(self.directory, self._timeout).close()  # This raises unless the workspace is mounted.
        return command_turn.run(command, self.directory, self.session, self.show, **options)

    def checkpoint(self, name: str | None = None) -> api.Checkpoint:
        return cast(api.Checkpoint, self.call("checkpoint", {"name": name}))

    def status(self) -> api.Status:
        return cast(api.Status, self.call("status"))

    def usage(self) -> api.Usage:
        """How far back the history goes, what fills the store, and which originals expire next."""
        return cast(api.Usage, self.call("usage"))

    def log(
        self,
        paths: Sequence[str] = (),
        *,
        n: int | None = None,
        steps: bool = False,
        session: str | None = None,
        before: int | None = None,
        secrets: bool = False,
        search: str | None = None,
        patch: bool = False,
        no_ignored: bool = False,
        deleted: bool = False,
        since: str | float | None = None,
        grep: str | None = None,
        name: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> api.Log:
        """`paths` may be globs. `grep` is a part of a label, and `name` a part of a path."""
        params = {"paths": list(paths), "n": n, "steps": steps, "session": session, "before": before}
        given = {"secrets": secrets, "search": search, "patch": patch, "no_ignored": no_ignored}
        given |= {"deleted": deleted, "grep": grep, "name": name}
        params |= {key: value for key, value in given.items() if value or value == ""}
        return cast(api.Log, self.call("log", {**params, "since": since}, on_progress))

    def show(
        self, ref: Ref | None = None, paths: Sequence[str] = (), **page: Unpack[ShowOptions]
    ) -> api.Show:
        return cast(api.Show, self.call("show", {"ref": ref, "paths": list(paths), **page}))

    def diff(
        self, ref: Ref | None = None, paths: Sequence[str] = (), **options: Unpack[DiffOptions]
    ) -> api.Diff:
        """The whole patch, or one page where the options ask for one. `outcome` says if it lacks a change."""
        params = {"ref": ref, "paths": list(paths), **options}
        first = cast(api.Diff, self.call("diff", params))
        is_one_page = options.keys() & {"offset", "limit", "max_bytes"}
        return first if is_one_page else join_diff(self.diff_pages(first, params))

    def diff_pages(self, first: api.Diff, params: Mapping[str, object]) -> Iterator[api.Diff]:
        """`first`, which the method `diff` gave for `params`, and the pages that follow it."""
        yield (page := first)
        while page["next"] is not None:
            # By its id, as `last` may come to mean another turn between two pages.
            yield (page := self.call("diff", {**params, "ref": first["id"], "offset": page["next"]}))

    def blame(
        self,
        path: str,
        ref: Ref | None = None,
        *,
        after: bool = True,
        secrets: bool = False,
        **page: Unpack[PageOptions],
    ) -> api.Blame:
        """Says who wrote each line of the file as it is now, or as `ref` left it."""
        params = {"path": path, "ref": ref, "after": after, "secrets": secrets}
        return cast(api.Blame, self.call("blame", {**params, **page}))

    def versions(self, path: str, **page: Unpack[PageOptions]) -> api.Versions:
        return cast(api.Versions, self.call("versions", {"path": path, **page}))

    def cat(self, ref: Ref, path: str, *, after: bool = False) -> bytes:
        return b"".join(self.stream("cat", {"ref": ref, "path": path, "after": after}))

    def stream(self, method: str, params: Mapping[str, object]) -> Iterator[bytes]:
        """The pages of `cat` or `quarantine.cat`, for files too large to hold."""
        offset = 0
        while True:
            page = self.call(method, {**params, "offset": offset})
            data = base64.b64decode(page["data"])
            offset += len(data)
            yield data
            if page["eof"]:
                return

    def undo(
        self,
        ref: Ref | None = None,
        paths: Sequence[str] = (),
        *,
        count: int | None = None,
        steps: int | None = None,
        session: str | None = None,
        hunk: Sequence[int] = (),
        newest: bool = False,
        **options: Unpack[RestoreOptions],
    ) -> api.Report:
        """With no `ref`, takes back the newest work of `session`, by default this client's own.

        `hunk` limits it to those hunks of one file, numbered from 1. With `newest` it takes back the newest
        change to each of `paths`, even one that a person made.
        """
        session = session or (self.session if ref is None else None)
        params = {"ref": ref, "paths": list(paths), "count": count, "steps": steps, "session": session}
        by_path = {"hunk": list(hunk) or None, "newest": newest or None}
        return cast(api.Report, self.call("undo", {**params, **by_path, **options}))

    def restore(
        self,
        ref: Ref,
        paths: Sequence[str] = (),
        *,
        after: bool = False,
        exact: bool = False,
        **options: Unpack[RestoreOptions],
    ) -> api.Report:
        """`exact` implies `keep_times`, and also removes the git objects that were made since."""
        params = {"ref": ref, "paths": list(paths), "after": after or None, "exact": exact or None}
        return cast(api.Report, self.call("restore", {**params, **options}))

    def redo(self, *, all: bool = False, **options: Unpack[RestoreOptions]) -> api.Report:
        return cast(api.Report, self.call("redo", {"session": self.session, "all": all or None, **options}))

    def adopt(self, name: str, paths: Sequence[str] = (), **options: Unpack[RestoreOptions]) -> api.Report:
        """Applies a fork's changes to the workspace as one turn. The fork stays until it is discarded."""
        params = {"name": name, "paths": list(paths), "session": self.session}
        return cast(api.Report, self.call("adopt", {**params, **options}))

    def checkout(
        self,
        ref: Ref,
        directory: str | os.PathLike[str],
        *,
        after: bool = False,
        further_roots: bool = False,
        on_progress: OnProgress | None = None,
    ) -> past_results.Checkout:
        """Copies a past state into `directory`.

        Like `exec`, `bisect` and `commit`, it works in this process.
        """
        from cowfs.past.checkout import checkout

        return checkout(self, ref, os.path.abspath(directory), after, further_roots, on_progress)

    def exec(
        self,
        ref: Ref,
        command: Sequence[str],
        *,
        after: bool = False,
        directory: str | None = None,
        stdin: File = None,
        stdout: File = None,
        stderr: File = None,
        timeout: float | None = None,
    ) -> past_results.Executed:
        from cowfs.past import execute

        run = execute.Command(command, directory or self.directory, stdin, stdout, stderr, timeout)
        return execute.execute(self, ref, after, run)

    def fork(
        self, name: str, ref: Ref | None = None, *, after: bool = False, parent: str | None = None
    ) -> fork_results.ForkInfo:
        """Makes a writable copy of the present, of the state just before `ref`, or of the fork `parent`."""
        params = {"name": name, "ref": ref, "after": after, "parent": parent}
        return cast(fork_results.ForkInfo, self.call("fork", params))

    def forks(self) -> fork_results.ForkList:
        return cast(fork_results.ForkList, self.call("forks"))

    def discard(self, *names: str) -> fork_results.Discarded:
        return cast(fork_results.Discarded, self.call("discard", {"names": list(names)}))

    def run_in_fork(
        self,
        name: str,
        command: Sequence[str],
        *,
        directory: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: File = None,
        stdout: File = None,
        stderr: File = None,
        timeout: float | None = None,
    ) -> fork_results.RanInFork:
        """Runs a command in a fork, at the workspace's own path. It forks the present if `name` is new."""
        from cowfs.past import execute

        run = execute.Command(command, directory or self.directory, stdin, stdout, stderr, timeout, env)
        return execute.in_fork(self, name, run)

    def bisect(
        self,
        command: Sequence[str],
        *,
        good: Ref | None = None,
        bad: Ref | None = None,
        directory: str | None = None,
        output: File = None,
        timeout: float | None = None,
        on_trial: Callable[[past_results.Trial], None] = lambda trial: None,
    ) -> past_results.Bisected:
        """`output` takes both of the command's streams. `on_trial` is called as each run starts and ends."""
        from subprocess import DEVNULL

        from cowfs.past import bisect, execute

        run = execute.Command(command, directory or self.directory, DEVNULL, output, output, timeout)
        return bisect.bisect(self, run, good, bad, on_trial)

    def commit(
        self,
        ref: Ref,
        paths: Sequence[str] = (),
        *,
        message: str | None = None,
        dry_run: bool = False,
        secrets: bool = False,
        trust_hooks: bool = False,
        on_output: Callable[[str], None] = lambda line: None,
    ) -> past_results.Committed:
        """`on_output` is given each line that git's hooks print."""
        from cowfs.past.commit.command import CommitOptions, commit

        return commit(self, ref, paths, CommitOptions(message, dry_run, secrets, trust_hooks, on_output))

    def quarantine(self, session: str | None = None) -> api.Quarantine:
        return cast(api.Quarantine, self.call("quarantine.list", {"session": session}))

    def quarantine_cat(self, entry: str) -> bytes:
        return b"".join(self.stream("quarantine.cat", {"id": entry}))

    def quarantine_restore(self, entry: str, **options: Unpack[RestoreOptions]) -> api.Report:
        return cast(api.Report, self.call("quarantine.restore", {"id": entry, **options}))

    def erase(self, path: str, ref: Ref | None = None, *, dry_run: bool = False) -> api.Erased:
        """Erases the saved contents of a file or directory, or only those that `ref` destroyed."""
        return cast(api.Erased, self.call("erase", {"path": path, "ref": ref, "dry_run": dry_run}))

    def purge(
        self, entries: Sequence[str] | None = None, *, session: str | None = None, all: bool = False
    ) -> api.Purged:
        """Erases those quarantine entries, those of `session`, or `all`. One of the three is required."""
        ids = None if entries is None else list(entries)
        return cast(
            api.Purged, self.call("quarantine.purge", {"ids": ids, "session": session, "all": all or None})
        )

    def check(self) -> api.Check:
        return cast(api.Check, self.call("check"))

    def gc(self) -> api.Collected:
        return cast(api.Collected, self.call("gc"))

    def events(self) -> Events:
        """Subscribes at once, on a connection of its own, and yields until the workspace is unmounted."""
        return Events(self.directory, self._timeout)
