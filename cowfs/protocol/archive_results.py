"""What `export` and `import` return."""

from typing import TypedDict

from cowfs.protocol.api import Problem


class Exported(TypedDict):
    workspace: str
    turns: int
    size: int
    whole: bool  # false where the store was damaged


class Imported(TypedDict):
    workspace: str
    store: str
    exported_from: str
    turns: int
    files: int
    mismatches: list[Problem]  # the first few of those that --force accepted
    mismatches_total: int
    detached_roots: list[str]
