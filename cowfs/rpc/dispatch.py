"""The table of socket methods, and the checks and result handling that every call shares."""

import errno
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cowfs.errors import CowfsError
from cowfs.linux import pids
from cowfs.protocol import params
from cowfs.restore import adopt, interrupted, perform, quarantine
from cowfs.review import blame, log, states
from cowfs.review import forks as fork_review
from cowfs.review.masking import Masker
from cowfs.rpc import erase, forks, root_limits, stale, status, turns
from cowfs.store.store import OUT_OF_SPACE
from cowfs.upkeep import check, expiry_notices, gc, usage
from cowfs.upkeep.archive import export
from cowfs.workspace import further_roots, hook_events, marking
from cowfs.workspace.workspace import Peer, Workspace, forbidden

Call = Callable[[str, dict[str, Any]], Any]
Composed = Callable[[Call, dict[str, Any]], dict[str, Any]]


class Method(NamedTuple):
    """A socket method: the function that implements it, its parameters and who may call it."""

    function: Callable[[Workspace, Peer, Any], Any]
    params: type[params.Params]
    is_for_guests: bool = True
    is_query: bool = False  # it may be stopped at any read of the store, and run again


METHODS = {
    "begin": Method(turns.begin, params.Begin),
    "step": Method(turns.step, params.Step),
    "end": Method(turns.end, params.End),
    "run": Method(marking.run, params.Run),
    "roots": Method(further_roots.roots, params.Roots),
    "checkpoint": Method(turns.checkpoint, params.Checkpoint),
    "whoami": Method(marking.whoami, params.Whoami),
    "follow": Method(hook_events.follow, hook_events.Follow),
    "status": Method(status.status, params.Params),
    "log": Method(log.log, params.Log, is_query=True),
    "show": Method(fork_review.show, params.Show, is_query=True),
    "diff": Method(fork_review.diff, params.Diff, is_query=True),
    "cat": Method(fork_review.cat, params.Cat, is_query=True),
    "blame": Method(blame.blame, params.Blame, is_for_guests=False, is_query=True),
    "versions": Method(blame.versions, params.Versions, is_for_guests=False, is_query=True),
    "state.open": Method(states.open_state, params.StateOpen, is_for_guests=False),
    "state.find": Method(states.find, params.StateFind, is_for_guests=False),
    "state.read": Method(states.read, params.StateRead, is_for_guests=False),
    "state.close": Method(states.close_state, params.OfState, is_for_guests=False),
    "state.between": Method(states.between, params.Between, is_for_guests=False, is_query=True),
    "fork": Method(forks.fork, forks.NewFork, is_for_guests=False),
    "fork.open": Method(forks.open_fork, forks.Open, is_for_guests=False),
    "forks": Method(forks.list_forks, params.Params, is_for_guests=False),
    "discard": Method(forks.discard, forks.Discard, is_for_guests=False),
    "stale": Method(stale.stale, params.Stale),
    "undo": Method(perform.undo, params.Undo),
    "restore": Method(perform.restore, params.Restore),
    "redo": Method(perform.redo, params.Redo),
    "adopt": Method(adopt.adopt, params.Adopt, is_for_guests=False),
    "quarantine.list": Method(quarantine.entries, params.QuarantineList, is_query=True),
    "quarantine.cat": Method(quarantine.cat, params.QuarantineCat, is_query=True),
    "quarantine.restore": Method(quarantine.restore, params.QuarantineRestore),
    "quarantine.purge": Method(quarantine.purge, params.Purge, is_for_guests=False),
    "check": Method(check.check, params.Params, is_for_guests=False, is_query=True),
    "export": Method(export.export, export.Export, is_for_guests=False),
    "erase": Method(erase.erase, erase.Erase, is_for_guests=False),
    "usage": Method(usage.usage, usage.Usage, is_for_guests=False, is_query=True),
    "noticed": Method(expiry_notices.noticed, expiry_notices.Noticed, is_for_guests=False),
    "gc": Method(gc.gc, params.Params, is_for_guests=False),
}

# No person is sure to read the results of these methods, so they do not use up a notice that is given only
# once, such as that of an interrupted restore. `status` repeats such a notice among its warnings instead.
_WITHOUT_ONE_TIME_NOTICES = frozenset(
    {
        "follow",
        "begin",
        "step",
        "end",
        "whoami",
        "stale",
        "status",
        "unmount",
        "keep",
        "restart",
        "usage",
        "noticed",
    }
)


def is_a_restore(name: str) -> bool:
    method = METHODS.get(_canonical(name))
    return method is not None and issubclass(method.params, params.Restoring)


def _canonical(name: str) -> str:
    return name.replace(" ", ".").replace("_", ".")


def _translate_pid(given: params.Params, peer: Peer) -> None:
    """Translates the `pid` parameter from the caller's pid namespace into the daemon's."""
    if isinstance(given, params.Begin | params.End | params.Run | params.Whoami) and given.pid:
        if pid := pids.as_seen_here(given.pid, peer.pid):
            given.pid = pid
        elif peer.pid:
            cause = f"there is no process {given.pid} in the caller's pid namespace"
            raise CowfsError("usage", cause, "give the id of a running process, or none")
        elif isinstance(given, params.Run):
            cause = "the daemon is in a pid namespace from which this command cannot be seen"
            raise CowfsError("unavailable", cause, "run it where the workspace was mounted")
        else:
            given.pid = None  # Its writes arrive with no id either, and a plain turn claims those.


class Dispatcher:
    """Answers method calls on one workspace.

    `composed` holds the methods that are built from other methods.
    """

    def __init__(self, workspace: Workspace, composed: dict[str, Composed]) -> None:
        self.workspace = workspace
        self.methods = dict(METHODS)
        self._composed = composed

    def _run(self, method: Method, peer: Peer, parsed: params.Params) -> Any:
        run = partial(method.function, self.workspace, peer, parsed)
        if method.is_query or (isinstance(parsed, params.Restoring) and parsed.dry_run):
            return self.workspace.history_lock.query(run, peer.has_gone)
        return run()

    def call(self, peer: Peer, name: str, given: dict[str, Any]) -> Any:
        with self.workspace.history_lock.urgently(is_a_restore(name)):
            return self._call(peer, name, given)

    def _call(self, peer: Peer, name: str, given: dict[str, Any]) -> Any:
        if name in self._composed:
            return self._composed[name](lambda name, given: self.call(peer, name, given), given)
        method = self.methods.get(_canonical(name))
        if method is None:
            known = ", ".join([*self.methods, "events", "version", *self._composed])
            raise CowfsError(
                "unknown_method", f"there is no method {name[:100]!r}", f"the methods are {known}"
            )
        if peer.is_guest and not method.is_for_guests:
            raise forbidden(f"only the user who mounted the workspace may call {name}")
        root_limits.require_reviewed(name)
        self.workspace.require_open()
        try:
            parsed = params.parse(method.params, name, given)
            _translate_pid(parsed, peer)
            result = self._run(method, peer, parsed)
            if name not in _WITHOUT_ONE_TIME_NOTICES and not peer.is_guest and isinstance(result, dict):
                interrupted.tell_once(self.workspace, result)
            may_warn = name not in _WITHOUT_ONE_TIME_NOTICES or name in ("follow", "status")
            if may_warn and not peer.is_guest and isinstance(result, dict):
                expiry_notices.attach(self.workspace, name, parsed, result)
            if not parsed.secrets:
                Masker(self.workspace, may_wait=name not in _WITHOUT_ONE_TIME_NOTICES).mask_result(result)
            return result
        except OSError as error:
            if error.errno in OUT_OF_SPACE:
                raise CowfsError(
                    "store_full",
                    f"{name} failed: the disk under {self.workspace.store.directory} is full",
                    "free some disk there, then try again",
                ) from None
            if error.errno == errno.ESTALE:
                raise CowfsError(
                    "unavailable",
                    f"{name} failed: files are being moved underneath the mount",
                    "run it again once that has stopped; `cowfs status` lists the processes there",
                ) from None
            raise CowfsError(
                "unavailable", f"{name} failed: {error}", "`cowfs check` verifies the store"
            ) from error
