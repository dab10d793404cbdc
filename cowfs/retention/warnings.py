"""Stores the warning that the quota is about to drop originals, and when the person was shown it."""

import contextlib
import time
from typing import Literal

import msgspec

from cowfs.errors import CowfsError
from cowfs.store.records import Decoder, encode
from cowfs.store.store import Store

Channel = Literal["command", "hook"]

_KEY = b"!forewarning"
_DAY = 86400
_REMEMBERED_SECONDS = 14 * _DAY  # A notice that is older than this is given again before anything goes.


class PendingExpiry(msgspec.Struct, array_like=True):
    """Describes the originals that are about to expire."""

    through: int  # the seq of the newest original that it is about
    count: int
    size: int
    paths: list[bytes]  # The paths of the few largest originals.
    kept_until: float  # when keep_originals ends for the first of them; 0 if it protects none
    shown_by: list[Channel] = []


class _Record(msgspec.Struct, array_like=True):
    notice: PendingExpiry | None = None
    told: list[tuple[int, float]] = []  # the `through` of each notice that was shown, and when


_decode = Decoder(_Record)


class ExpiryWarnings:
    """The current warning and those shown. Call `announce` and `note_shown` with the gate's lock held."""

    def __init__(self, store: Store, keep_originals: float) -> None:
        self._store = store
        self.grace = min(_DAY, keep_originals)  # How long the person has to act on a warning.
        self._record = _Record()
        with contextlib.suppress(CowfsError):
            self._record = _decode(store.tables.get(_KEY) or b"")

    @property
    def notice(self) -> PendingExpiry | None:
        return self._record.notice

    def pending(self, channel: Channel) -> PendingExpiry | None:
        """Returns the current warning, unless it has been shown on this channel."""
        return self.notice if self.notice and channel not in self.notice.shown_by else None

    def told_at(self, seq: int) -> float | None:
        """When the person was first told of the original that change `seq` found."""
        recently = time.time() - _REMEMBERED_SECONDS
        return min(
            (at for through, at in self._record.told if seq <= through and at > recently), default=None
        )

    def announce(self, notice: PendingExpiry | None) -> None:
        if notice != self.notice:
            self._record.notice = notice
            self._store.tables.stage(_KEY, encode(self._record))

    def note_shown(self, channel: Channel, through: int) -> None:
        notice, now = self.pending(channel), time.time()
        if notice and through <= notice.through:
            told = [each for each in self._record.told if each[1] > now - _REMEMBERED_SECONDS]
            self._record.told = [*told, (through, now)]
            if through == notice.through:
                notice.shown_by.append(channel)
            self._store.tables.stage(_KEY, encode(self._record))
