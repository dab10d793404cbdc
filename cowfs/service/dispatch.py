"""Routes a method call to its function."""

import errno
from collections.abc import Callable
from typing import Any, NamedTuple

from cowfs.errors import CowfsError
from cowfs.linux import pids
from cowfs.service import (
    checking,
    collecting,
    exporting,
    following,
    interruptions,
    log,
    marking,
    params,
    quarantine,
    questions,
    reading,
    restoring,
    root_limits,
    roots,
    states,
    status,
)
from cowfs.service.labels import Masker
from cowfs.service.workspace import Peer, Workspace, forbidden
from cowfs.store.store import OUT_OF_SPACE

Call = Callable[[str, dict[str, Any]], Any]
Composed = Callable[[Call, dict[str, Any]], dict[str, Any]]


class Method(NamedTuple):
    function: Callable[[Workspace, Peer, Any], Any]
    params: type[params.Params]
    is_for_guests: bool = True


METHODS = {
    "begin": Method(marking.begin, params.Begin),
    "step": Method(marking.step, params.Step),
    "end": Method(marking.end, params.End),
    "run": Method(marking.run, params.Run),
    "roots": Method(roots.roots, params.Roots),
    "checkpoint": Method(marking.checkpoint, params.Checkpoint),
    "whoami": Method(marking.whoami, params.Whoami),
    "follow": Method(following.follow, following.Follow),
    "status": Method(status.status, params.Params),
    "log": Method(log.log, params.Log),
    "show": Method(reading.show, params.Show),
    "diff": Method(reading.diff, params.Diff),
    "cat": Method(reading.cat, params.Cat),
    "blame": Method(questions.blame, params.Blame, is_for_guests=False),
    "versions": Method(questions.versions, params.Versions, is_for_guests=False),
    "state.open": Method(states.open_state, params.State, is_for_guests=False),
    "state.find": Method(states.find, params.StateFind, is_for_guests=False),
    "state.read": Method(states.read, params.StateRead, is_for_guests=False),
    "state.close": Method(states.close_state, params.OfState, is_for_guests=False),
    "state.between": Method(states.between, params.Between, is_for_guests=False),
    "stale": Method(reading.stale, params.Stale),
    "undo": Method(restoring.undo, params.Undo),
    "restore": Method(restoring.restore, params.Restore),
    "redo": Method(restoring.redo, params.Redo),
    "quarantine.list": Method(quarantine.entries, params.QuarantineList),
    "quarantine.cat": Method(quarantine.cat, params.QuarantineCat),
    "quarantine.restore": Method(quarantine.restore, params.QuarantineRestore),
    "quarantine.purge": Method(quarantine.purge, params.Purge, is_for_guests=False),
    "check": Method(checking.check, params.Params, is_for_guests=False),
    "export": Method(exporting.export, exporting.Export, is_for_guests=False),
    "gc": Method(collecting.gc, params.Params, is_for_guests=False),
}

# `status` has the news among its warnings instead, for as long as nothing else has told it.
_READ_BY_NO_PERSON = frozenset(
    {"follow", "begin", "step", "end", "whoami", "stale", "status", "unmount", "keep", "restart"}
)


def _translate_pid(given: params.Params, peer: Peer) -> None:
    """A caller in a sandbox numbers processes in its own way, and the kernel tells us only its own id."""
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


class Service:
    def __init__(self, workspace: Workspace, composed: dict[str, Composed]) -> None:
        self.workspace = workspace
        self.methods = dict(METHODS)
        self._composed = composed

    def call(self, peer: Peer, name: str, given: dict[str, Any]) -> Any:
        if name in self._composed:
            return self._composed[name](lambda name, given: self.call(peer, name, given), given)
        method = self.methods.get(name.replace(" ", ".").replace("_", "."))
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
            result = method.function(self.workspace, peer, parsed)
            if name not in _READ_BY_NO_PERSON and not peer.is_guest and isinstance(result, dict):
                interruptions.tell_once(self.workspace, result)
            if not parsed.secrets:
                Masker(self.workspace, may_wait=name not in _READ_BY_NO_PERSON).mask_result(result)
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
