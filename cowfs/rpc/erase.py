"""The `erase` method. The work is done in upkeep/erase_paths.py."""

from cowfs.errors import CowfsError
from cowfs.history.reader import Reader
from cowfs.protocol import api, params
from cowfs.review import targets
from cowfs.store.records import StepId
from cowfs.upkeep.erase_paths import erase_path
from cowfs.workspace.workspace import Peer, Workspace


class Erase(params.Params, kw_only=True):
    path: str = ""
    paths: tuple[str, ...] = ()
    ref: params.Ref | None = None
    dry_run: bool = False


def erase(workspace: Workspace, peer: Peer, given: Erase) -> api.Erased:
    named = [given.path] if given.path else given.paths
    if len(named) != 1:
        raise CowfsError("usage", "erase needs one path", "`cowfs erase PATH [REF]`")
    [path] = workspace.paths(named)
    return erase_path(workspace, path, lambda reader: _steps_of(reader, peer, given.ref), given.dry_run)


def _steps_of(reader: Reader, peer: Peer, ref: params.Ref | None) -> set[StepId] | None:
    if ref is None:
        return None
    subject = targets.resolve(reader, peer, ref)
    if subject.is_a_point:
        message = f"{ref} is a point in the history, and destroyed nothing"
        raise CowfsError("usage", message, "name a turn, a step or a restore; `cowfs log PATH` lists them")
    return {step.id for step in subject.steps}
