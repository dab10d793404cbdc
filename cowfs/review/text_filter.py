"""Selects the net changes that added or removed some text."""

import os

from cowfs.history.displayed_changes import Replacing
from cowfs.history.interleaved_edits import own_result
from cowfs.history.net_changes import Delta
from cowfs.history.search import count_differs
from cowfs.history.versions import Version, Versions
from cowfs.store.chunks import Unavailable
from cowfs.workspace.workspace import Peer

_UNSEARCHED_NAMED = 10


class TextFilter:
    """Searches changes for `text`. `unsearched` collects the first few files that could not be read."""

    def __init__(self, peer: Peer, text: str, searches_git: bool) -> None:
        self._peer = peer
        self._text = os.fsencode(text)
        self._searches_git = searches_git
        self.unsearched: dict[bytes, str] = {}

    def passes(self, versions: Versions, delta: Delta) -> bool:
        if b".git" in delta.path.split(b"/") and not self._searches_git:
            return False
        replaced = delta.replaced.version if isinstance(delta, Replacing) else None
        sides: list[tuple[Version | None, Version | None]] = [(replaced, None)] if replaced else []
        if delta.rewritten or not (delta.old and delta.new):
            sides.append((delta.old.version if delta.old else None, own_result(delta, versions)[0]))
        if self._peer.is_guest and any(v.meta.uid != self._peer.uid for pair in sides for v in pair if v):
            return False
        try:
            return any(count_differs(versions, old, new, self._text) for old, new in sides)
        except Unavailable as reason:
            if len(self.unsearched) < _UNSEARCHED_NAMED:
                self.unsearched[delta.path] = str(reason)
            return False
