"""Warns the user of originals that the quota is about to evict: once in a command, and once by the hook."""

import os
import time

from cowfs.protocol import api, params
from cowfs.retention.warnings import Channel, PendingExpiry
from cowfs.workspace import hook_events
from cowfs.workspace.workspace import Peer, Workspace

_HOOK_EVENTS_THAT_SHOW = ("start", "prompt", "pause")


class Noticed(params.Params, kw_only=True):
    through: int


def text_of(notice: PendingExpiry) -> str:
    from humanfriendly import format_size  # type: ignore[import-untyped]
    from humanfriendly.text import pluralize  # type: ignore[import-untyped]

    names = ", ".join(map(os.fsdecode, notice.paths)) + (
        " and more" if notice.count > len(notice.paths) else ""
    )
    when = "are next to expire"
    if notice.kept_until > time.time():
        when = f"begin to expire on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(notice.kept_until))}"
    return (
        f"the store is short of room, and the saved contents of {pluralize(notice.count, 'original')} "
        f"({format_size(notice.size, binary=True)}: {names}) {when}. They may be the only copies. "
        "`cowfs undo PATH` brings one back, and a larger max_store_size keeps them"
    )


def current(workspace: Workspace) -> PendingExpiry | None:
    """The last notice, unless an erase or a larger quota has since made room."""
    notice = workspace.retention.warnings.notice
    is_over_quota = workspace.store.used() > workspace.settings.max_store_size
    return notice if notice and (is_over_quota or workspace.retention.disk_shortage()) else None


def attach(workspace: Workspace, method: str, given: params.Params, result: dict[str, object]) -> None:
    """Adds the pending notice to `result`.

    A script may never display a result, so a command's notice counts as shown only when the command calls
    `noticed`.
    """
    is_hook = isinstance(given, hook_events.Follow)
    if isinstance(given, hook_events.Follow) and given.event not in _HOOK_EVENTS_THAT_SHOW:
        return
    channel: Channel = "hook" if is_hook else "command"
    if (notice := current(workspace)) and channel not in notice.shown_by:
        result["expiry_notice"] = api.ExpiryNotice(text=text_of(notice), through=notice.through)
        if is_hook or method == "gc":
            _note_shown(workspace, channel, notice.through)


def noticed(workspace: Workspace, peer: Peer, given: Noticed) -> dict[str, object]:
    """The method by which a front end says that it has shown a notice."""
    sessions = workspace.sessions
    with workspace.lock:
        # What an agent's own commands print is read by the agent, not by the person.
        is_agents = (
            peer.pid not in sessions.claims and sessions.session_of(peer.pid) in workspace.open_turns.marked
        )
    if not is_agents:
        _note_shown(workspace, "command", given.through)
    return {}


def _note_shown(workspace: Workspace, channel: Channel, through: int) -> None:
    with workspace.lock:
        workspace.retention.warnings.note_shown(channel, through)
        workspace.flush()
    workspace.retention.reconsider()
