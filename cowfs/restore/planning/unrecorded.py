"""Says where a restore to a point looks for changes that have no record."""

from collections.abc import Container, Sequence

from cowfs.history import unrecorded_changes
from cowfs.history.reader import Reader
from cowfs.locate import mounts, state_home
from cowfs.restore.planning.never_rewound import NeverRewound
from cowfs.restore.scopes import Request
from cowfs.workspace.workspace import Workspace


def unrecorded_under(
    workspace: Workspace,
    reader: Reader,
    request: Request,
    paths: Sequence[bytes],
    settled: Container[bytes] = (),
    never_rewound: NeverRewound | None = None,
) -> list[tuple[bytes, str]]:
    """What changed under `paths`, underneath the mount or with none mounted, since the request's point."""
    assert request.point is not None
    workspace.kernel.catch_up()
    roots = workspace.recorder.roots
    further = list(roots.paths())
    # A further root may hold the stores, and other workspaces, which have histories of their own.
    elsewhere = (state_home(), *(each.workspace for each in mounts())) if further else ()
    not_ours = {path for path in map(roots.relative, elsewhere) if path and path.startswith(b"../")}

    def is_skipped(path: bytes, is_directory: bool) -> bool:
        is_spared = never_rewound is not None and never_rewound.covers(path)
        return is_spared or path in not_ours or workspace.policy.is_excluded(path, is_directory)

    point, when, steps = request.checked_until or request.point, request.when, request.steps
    return unrecorded_changes.since_point(reader, point, when, steps, paths, further, settled, is_skipped)
