"""The base class for a unit in a restore plan, and the context that all units of one plan share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cowfs.capture.policy import Policy
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader, is_under
from cowfs.history.unit_locations import UnitSurvey
from cowfs.history.versions import same_attributes
from cowfs.restore.plan import Action, Draft, RestoreOptions
from cowfs.restore.planning.conflicts import ConflictCheck
from cowfs.restore.planning.in_use import FileUsers
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change, Turn


@dataclass(frozen=True)
class Surroundings:
    """What planning needs to know about the request and the workspace, besides the net changes."""

    changes: Sequence[Change] = ()  # the changes that are being undone
    paths: Sequence[bytes] = ()  # as the user named them; a packed ref has a path, but no file
    workspace: str = ""
    relative: Callable[[str], bytes | None] = lambda path: None  # None for a path outside every root
    device: int = 0  # of the mount
    turns: Sequence[Turn] = ()  # the turns undone whole, including steps that changed nothing
    is_mount: Callable[[int], bool] = lambda device: False  # also true for the mounts of further roots
    # For a restore to a point: whether the history has every change made in a directory since then.
    is_fully_recorded: Callable[[bytes], bool] = lambda directory: False
    fork: str = ""  # the name of the fork, if the plan adopts one


class PlanContext:
    """What the units of one plan share."""

    def __init__(
        self,
        reader: Reader,
        policy: Policy,
        options: RestoreOptions,
        survey: UnitSurvey,
        around: Surroundings,
    ) -> None:
        self.reader = reader
        self.policy = policy
        self.options = options
        self.survey = survey
        self.around = around
        self.users = FileUsers(reader, around.workspace, around.device, around.is_mount)
        self.survivors: set[bytes] = set()  # git directories that the work made, and that stay
        self.keeps_commits = False  # some ref that the work moved stays where it is
        # For each repository, a function that reads the pointer files in the commits and indexes that return.
        self.returning_blobs: list[Callable[[], list[bytes]]] = []
        self.held_back: set[bytes] = set()  # units that were to go back, and cannot

    def conflict_check(self, findings: Draft, merge: bool = False) -> ConflictCheck:
        """A conflict check that records its problems in `findings`."""
        return ConflictCheck(self.reader, self.policy, replace(self.options, merge=merge), findings)

    @cached_property
    def span(self) -> tuple[int, int]:
        """When the work began and ended, in nanoseconds."""
        ids = {change.step for change in self.around.changes}
        steps = [step for each in ids if (step := self.reader.store.step(each))]
        started = min((step.started for step in steps), default=2**33)
        return int(started * 1e9), int(max((step.ended or 2**33 for step in steps), default=0) * 1e9)

    def is_back_in_place(self, delta: Delta) -> bool:
        """Whether a seeming rename left the file at the same path, unchanged.

        That happens when its directory was removed and made again.
        """
        old, new = delta.old, delta.new
        if delta.kind != "renamed" or delta.rewritten or not old or not new:
            return False
        is_at_its_path = old.path == new.path or self.survey.path(old.place) == self.survey.path(new.place)
        return is_at_its_path and same_attributes(old.version.meta, new.version.meta)

    def lost_contents(self, actions: Sequence[Action]) -> list[Problem]:
        """Reads all the saved contents that the actions need, and reports what is missing or damaged.

        Otherwise the damage would be found only after part of the unit had been written.
        """
        lost = []
        for action in actions:
            try:
                for block in action.content.stored if action.content else ():
                    assert action.content is not None
                    self.reader.versions.block(action.content, block)
            except Unavailable as reason:
                lost.append(Problem(action.path, Code.UNAVAILABLE, str(reason)))
        return lost


class Unit:
    """A group of files that a restore changes together or not at all."""

    def __init__(self, context: PlanContext, path: bytes) -> None:
        self.context = context
        self.path = path
        self.deltas: list[Delta] = []  # all the work's net changes to it, even those not selected
        self.ours: list[Change] = []  # the individual changes behind `deltas`
        self.kept: list[Change] = []  # others' changes to it since the work began
        self.atomic_actions: list[Action] = []  # if one of these actions is blocked, all of them are dropped
        # These actions always run, but if one of them is blocked, the unit's atomic actions are dropped.
        self.relies_on: list[Action] = []

    def is_named(self) -> bool:
        """Whether the user named a path inside the unit, even one that is unchanged or does not exist."""
        return any(is_under(path, [self.path]) for path in self.context.around.paths)

    def plan(self, chosen: Sequence[Delta], plan: Draft) -> list[Action]:
        """Adds conflicts and failures to the plan, and returns `atomic_actions` with any other actions."""
        raise NotImplementedError

    def give_up(self, plan: Draft) -> None:
        """Drops every action in `atomic_actions`, because one of them is blocked."""
        self.atomic_actions = []

    def report(self, plan: Draft) -> None:
        """Adds the unit's outcome to the plan, once it is known whether `atomic_actions` will run."""
