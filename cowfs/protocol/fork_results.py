"""The results of the methods that make, list, open and discard forks."""

from typing import NotRequired, TypedDict

from cowfs.protocol.api import Problem
from cowfs.protocol.past_results import Executed, OpenState


class ForkProcess(TypedDict):
    pid: int
    command: str


class ForkInfo(TypedDict):
    name: str
    created: float
    parent: str | None  # the fork that it was made from, which may have been discarded since
    base: str  # the state in which it, or its oldest ancestor, left the workspace
    size: int  # bytes on disk, including the layers that it shares with other forks
    changes: NotRequired[int]  # how many paths differ from the base
    in_use: bool
    running: list[ForkProcess]
    gaps: list[Problem]  # paths of the base that commands have found to be not as they were


class ForkList(TypedDict):
    forks: list[ForkInfo]


class Discarded(TypedDict):
    discarded: list[str]


class OpenFork(TypedDict):
    """What a process needs to run a command in a fork."""

    store: str
    is_new: bool
    state: OpenState  # the base


class RanInFork(Executed):
    fork: str
    is_new: bool  # whether this call made the fork
