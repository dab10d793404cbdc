"""Resolves a REF, such as `7`, `7.2`, `r3` or a checkpoint's name, to turns, steps and points."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from cowfs.capture.turns.open_turns import step_ref, turn_ref
from cowfs.errors import CowfsError
from cowfs.store.records import Checkpoint, Step, Turn
from cowfs.store.store import Store
from cowfs.text import times

_NUMBERED = re.compile(r"#?(r?)0*(\d{1,18})(?:\.0*(\d{1,18}))?", re.IGNORECASE | re.ASCII)
LAST = "last"


@dataclass
class Work:
    """A turn or restore, or some steps of it."""

    turn: Turn
    steps: list[Step]
    is_whole: bool

    @property
    def ref(self) -> str:
        return turn_ref(self.turn.id) if self.is_whole else step_ref(self.steps[0].id)

    @property
    def label(self) -> str:
        return self.turn.label if self.is_whole else self.steps[0].label

    @property
    def point(self) -> int:
        return self.turn.point if self.is_whole else self.steps[0].point

    @property
    def is_undone(self) -> bool:
        return any(step.undone for step in self.steps) and not pending(self.steps)


def pending(steps: Iterable[Step]) -> list[Step]:
    """Returns the steps that changed something, or still may, and have not been undone."""
    return [step for step in steps if (step.first or step.gaps or step.ended is None) and not step.undone]


def is_marked(turn: Turn) -> bool:
    return turn.kind in ("marked", "run")


def is_agents(turn: Turn) -> bool:
    """Whether the turn is an agent's: a marked turn, or later writes of a process that one started."""
    return is_marked(turn) or bool(turn.started_by)


def whole(store: Store, turn: Turn) -> Work:
    return Work(turn, store.steps(turn.id), is_whole=True)


def is_a_time(name: str) -> bool:
    try:
        return name.startswith("@") and bool(times.parse(name, time.time()))
    except CowfsError:
        return False


def is_reserved(name: str) -> bool:
    """Whether the name already means something as a REF, so that a checkpoint cannot have it."""
    return name.lower() == LAST or is_a_time(name) or _NUMBERED.fullmatch(name) is not None


def expired(ref: str) -> CowfsError:
    return CowfsError(
        "expired_ref",
        f"{ref} has expired: retention evicted it",
        "`cowfs log` lists what is kept; raise max_store_size, keep_turns or keep_age to keep more",
    )


def unknown(ref: str) -> CowfsError:
    return CowfsError(
        "unknown_ref", f"there is no turn, step or checkpoint {ref!r}", "`cowfs log --steps` lists them"
    )


def resolve(store: Store, ref: str) -> Work | Checkpoint:
    """Resolves a number or a checkpoint's name. `review.selection.resolve` also handles `last` and times."""
    match = _NUMBERED.fullmatch(ref)
    if match is None:
        checkpoint = store.checkpoint(ref)
        if checkpoint is None:
            alike = [each for each in store.checkpoints() if each.name.lower() == ref.lower()]
            if len(alike) != 1:
                raise unknown(ref)
            checkpoint = alike[0]
        if not checkpoint.pinned and checkpoint.point < store.state.expired_before:
            raise expired(f"checkpoint {ref}")
        return checkpoint
    is_restore, number = bool(match[1]), int(match[2])
    turn = store.turn(-number if is_restore else number) if number else None
    if turn is None or turn.expired:
        issued = store.state.next_restore if is_restore else store.state.next_turn
        raise expired(f"{'restore' if is_restore else 'turn'} {ref}") if 0 < number < issued else unknown(ref)
    if match[3] is None:
        return whole(store, turn)
    step = store.step((turn.id, int(match[3])))
    if step is None:
        raise unknown(ref)
    return Work(turn, [step], is_whole=False)
