"""Validates an archive's records, and adapts them to the copy that imports them."""

import time
from collections.abc import Mapping

from cowfs.capture import exclusion, roots
from cowfs.store.keys import LOSSES, inode_key
from cowfs.store.records import ROOT, Change, Decoder, Object, Place, StoreState, Turn, encode
from cowfs.tree.nodes import is_further_root
from cowfs.upkeep.archive.compare import Matching, require_plain
from cowfs.upkeep.archive.file_format import Head, bad_archive

_STATE, _ROOTS = b"!state", b"!roots"
_LONGEST_KEY = 511  # LMDB's
_NO_DIRECTORY = (0, -1)
_decode_change, _decode_object = Decoder(Change), Decoder(Object)
_decode_state, _decode_turn = Decoder(StoreState), Decoder(Turn)
_decode_roots, _decode_origin = Decoder(list[roots.Root]), Decoder(exclusion.MovedFrom)


def travels(key: bytes) -> bool:
    """Whether a key is exported. Most keys that start with `!` concern only one store or one daemon."""
    return key[:1] != b"!" or key in (_STATE, b"!settings", _ROOTS) or key.startswith(LOSSES)


class Translation:
    """Adapts the records of one archive. The store's state is kept in `state`, for the caller to write."""

    def __init__(self, head: Head, matching: Matching, attached: Mapping[bytes, roots.Root]) -> None:
        self._head = head
        self._matching = matching
        self._attached = attached
        self.roots: list[bytes] = []
        self.state: StoreState | None = None

    def entry(self, key: bytes, value: bytes) -> tuple[bytes, bytes] | None:
        if not 0 < len(key) <= _LONGEST_KEY or not travels(key):
            raise bad_archive("holds a key that no history has")
        table = key[:1]
        if table == b"c":
            value = self._change(_decode_change(value))
        elif table == b"o":
            record = _decode_object(value)
            self._require_inside(*record.names, record.last_place)
        elif table == b"n":
            self._require_inside((int.from_bytes(key[1:9]), key[9:]))
        elif table == b"i":
            node_id = self._matching.node_id(int.from_bytes(key[1:]))
            return None if node_id is None else (inode_key(node_id), value)
        elif table in (b"t", b"r"):
            turn = _decode_turn(value)
            turn.uid = self._matching.user(turn.uid)
            value = encode(turn)
        elif table == b"x":
            # Files that moved with a directory are recognised by a ctime before this time, and the copy's
            # ctimes are all new.
            value = encode(exclusion.MovedFrom(_decode_origin(value).path, time.time_ns()))
        elif key == _ROOTS:
            value = self._roots(_decode_roots(value))
        elif key == _STATE:
            self._take_state(_decode_state(value))
            return None
        return key, value

    def _require_inside(self, *places: Place | None) -> None:
        for directory, name in filter(None, places):
            if directory != ROOT or name not in self.roots:
                require_plain(name)

    def _change(self, change: Change) -> bytes:
        self._require_inside(change.linked, change.unlinked)
        for meta in filter(None, (change.before, change.after)):
            self._matching.restamp(meta)
        return encode(change)

    def _roots(self, theirs: list[roots.Root]) -> bytes:
        """Attaches only the roots that the user named on import, even if the others exist on this machine."""
        self.roots = [root.name for root in theirs if is_further_root(root.name)]
        if len(self.roots) < len(theirs):
            raise bad_archive("names a root that could lead out of the workspace unchecked")
        return encode(
            [self._attached.get(r.name) or roots.Root(r.name, r.path, _NO_DIRECTORY) for r in theirs]
        )

    def _take_state(self, state: StoreState) -> None:
        state.machine = ""  # Turns that were open end here, but no power cut took their records.
        if state.mounted_at and not state.unmounted_at:
            state.unmounted_at = self._head.time
        state.heartbeat = min(self._head.time, time.time_ns())
        # Never equal to the copy's identity, which could match the original's by chance.
        state.mounted_identity = (0, 0)
        self.state = state
