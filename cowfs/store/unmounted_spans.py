"""Records the periods in which the workspace was not mounted, so that no change to it was recorded."""

import contextlib
import time
from collections.abc import Iterator

from cowfs.errors import CowfsError
from cowfs.store.records import Decoder, Unmounted, encode
from cowfs.store.store import Store

FILE_CLOCK_LAG_NS = 10**7  # The kernel timestamps files with a coarse clock that may be this far behind.
_KEYS = b"g"
_decode = Decoder(Unmounted)


def note_mount(store: Store) -> None:
    """Ends the current unmounted period, if there is one, and stores it."""
    state = store.state
    if state.unmounted_at:
        is_copy = state.mounted_identity != state.identity
        end, last_turn = time.time_ns(), state.next_turn - 1
        span = Unmounted(state.unmounted_at, end, store.tick(), last_turn, is_copy, state.is_between_runs)
        store.tables.stage(_KEYS + span.point.to_bytes(8), encode(span))
    state.mounted_at, state.unmounted_at, state.mounted_identity = time.time_ns(), 0, state.identity
    state.is_between_runs = False


def note_death(store: Store) -> None:
    """If the last daemon died with the store open, starts an unmounted period at its last sign of life."""
    state = store.state
    if state.mounted_at and not state.unmounted_at:
        last_alive = max(store.stamps.last_change, state.heartbeat, state.mounted_at)
        state.unmounted_at = min(last_alive + FILE_CLOCK_LAG_NS, time.time_ns())
        store.put_state()


def spans(store: Store) -> Iterator[Unmounted]:
    """Yields the unmounted periods, newest first. The current one, if any, has no end."""
    state = store.state
    if state.unmounted_at:
        is_copy = state.mounted_identity != state.identity
        yield Unmounted(
            state.unmounted_at, None, state.clock, state.next_turn - 1, is_copy, state.is_between_runs
        )
    for _, value in store.tables.scan(_KEYS, _KEYS + b"\xff", reverse=True):
        with contextlib.suppress(CowfsError):
            yield _decode(value)


def forget_before(store: Store, point: int) -> None:
    for key, _ in list(store.tables.scan(_KEYS, _KEYS + point.to_bytes(8))):
        store.tables.stage(key, None)
