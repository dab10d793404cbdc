"""Decides which deletions go ahead when the store's disk is full.

People delete files to make room, so those must not be refused as other changes are.
"""

from collections.abc import Sequence

from cowfs.capture.intents import Intent
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.store.store import Store


def is_own_deletion(step: OpenStep, intents: Sequence[Intent], store_device: int) -> bool:
    """Whether a person is deleting something on the store's own disk."""
    first = intents[0]
    if first.linked or not first.unlinked or len(intents) > 1 or step.is_restore or step.turn.is_agents:
        return False
    return first.info is not None and first.info.st_dev == store_device


def may_hold_an_original(store: Store, oid: int) -> bool:
    """Whether undoing an agent's change may need this file.

    If an agent overwrote part of it, the rest of the original exists only in the file.
    """
    record = store.object(oid)
    seq = record.last if record else 0
    while seq and (change := store.change(seq)):
        turn = store.turn(change.step[0]) if change.before_blocks else None
        if turn and (turn.kind != "unmarked" or turn.started_by):
            return True
        seq = change.previous if change.previous < seq else 0
    return False
