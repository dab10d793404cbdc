"""Serves further roots: directories outside the workspace that `--also` records too.

The `roots` method tells a caller which bind mounts it needs in order to see them through cowfs.
"""

import contextlib
import os
from collections.abc import Sequence

from cowfs import installation
from cowfs.capture import symlinks
from cowfs.capture.protection import named_path
from cowfs.errors import CowfsError
from cowfs.linux import binds
from cowfs.locate import is_within, mounts
from cowfs.protocol import api, params
from cowfs.settings import state_home
from cowfs.workspace.workspace import Peer, Workspace, forbidden


def roots(workspace: Workspace, peer: Peer, given: params.Roots) -> api.Roots:
    if peer.is_guest and given.also:
        raise forbidden("only the user who mounted the workspace may add a root")
    if relative := [path for path in given.also if not os.path.isabs(path) or "\0" in path]:
        raise CowfsError("usage", f"{relative[0]!r} is not an absolute path", "start it with /")
    served = serve(workspace, [*workspace.settings.also, *map(os.path.realpath, given.also)])
    with workspace.lock:
        # `run` opens its turn first, and then asks for its roots.
        marked = workspace.open_turns.marked.values()
        if (turn := max(marked, key=lambda each: each.record.id, default=None)) and turn.record.misses_roots:
            turn.record.misses_roots = workspace.recorder.roots.is_any_unserved()
            workspace.store.put_turn(turn.record)
    served["warnings"] = unprotected(workspace, [*workspace.settings.protect, *given.protect])
    return served


def unprotected(workspace: Workspace, patterns: Sequence[str]) -> list[str]:
    """A warning for each `protect` pattern that names something outside every recorded directory."""
    advice = "Add `--also` with a directory above it"
    causes = {pattern: _why_unprotected(workspace, pattern) for pattern in patterns if pattern[:1] != "!"}
    return [f"{pattern} is NOT protected: {cause}. {advice}" for pattern, cause in causes.items() if cause]


def _why_unprotected(workspace: Workspace, pattern: str) -> str:
    roots = workspace.recorder.roots
    line = roots.pattern(pattern)
    # To gitignore a leading slash is the top of the workspace, but `/srv/data` may be meant as an absolute
    # path.
    is_elsewhere = line == pattern and pattern.startswith("/") and _exists_only_outside(workspace, pattern)
    if line is None or is_elsewhere:
        return "it lies outside the workspace"
    with workspace.lock:
        target, links = symlinks.resolve(workspace.recorder.tree, roots, named_path(line))
    return "a symlink leads from it out of the workspace" if links and target is None else ""


def _exists_only_outside(workspace: Workspace, pattern: str) -> bool:
    path = named_path(pattern)
    with workspace.lock:
        names = workspace.recorder.tree.listing(workspace.recorder.tree.root)
    if not path or path.split(b"/")[0] in names:
        return False
    return os.path.lexists(b"/" + (os.path.dirname(path) or path))


def serve(workspace: Workspace, also: Sequence[str]) -> api.Roots:
    recorder = workspace.recorder
    wanted = sorted({path for path in also if not is_within(path, workspace.path)})
    tops = [path for path in wanted if not any(path != other and is_within(path, other) for other in wanted)]
    kept: list[str] = []
    read_only: list[str] = []
    if tops:
        with workspace.history_lock:
            for path in tops:
                _refuse_our_own(path)
                recorder.roots.show(path)
            kept, read_only = _keep_out_of_reach(workspace, tops)
    return {
        "roots": [
            {"path": path, "source": os.path.join(workspace.path, os.fsdecode(recorder.roots.shown[path]))}
            for path in tops
        ],
        "kept": kept,
        "read_only": read_only,
        "warnings": [],
    }


def _refuse_our_own(path: str) -> None:
    """Refuses a root that is one of cowfs's own directories. A root may still contain them."""
    private = [os.path.realpath(each) for each in (state_home(), installation.settings_directory())]
    if path in map(os.path.realpath, installation.directories()) or any(is_within(path, x) for x in private):
        message = f"cannot record {path} too: cowfs needs it in order to undo"
        raise CowfsError("bad_setting", message, "leave it out of `--also`")


def _keep_out_of_reach(workspace: Workspace, tops: list[str]) -> tuple[list[str], list[str]]:
    """Returns the mounts inside `tops` that stay as they are, and cowfs's directories that become read-only.

    Other cowfs mounts are left to their own daemons, because two daemons that served each other could
    deadlock.
    """

    def inside(paths: list[str]) -> list[str]:
        found = {path for path in paths if any(path != top and is_within(path, top) for top in tops)}
        found = {path for path in found if path == workspace.path or not is_within(path, workspace.path)}
        return sorted(path for path in found if not any(path != x and is_within(path, x) for x in found))

    recorder, socket = workspace.recorder, workspace.kernel.socket or ""
    own = [os.path.realpath(path) for path in (*installation.directories(), workspace.store.directory)]
    kept = inside([workspace.path, *(mount.workspace for mount in mounts()), *recorder.roots.extra_mounts])
    read_only = inside([path for path in own if os.path.isdir(path)])
    on_the_way = installation.on_the_way([workspace.store.directory, socket])
    settings = os.path.realpath(installation.settings_directory())
    recorder.roots.keep_for_cowfs([*kept, *read_only], [settings], on_the_way)
    return kept, read_only


def show_everywhere(workspace: Workspace) -> None:
    """Mounts the roots of the `also` setting for every process, where that is permitted and safe."""
    served, recorder = serve(workspace, workspace.settings.also), workspace.recorder
    for root in served["roots"]:
        path = root["path"]
        holds_cowfs = any(is_within(each, path) for each in served["read_only"])
        if holds_cowfs or binds.is_shown(path, workspace.kernel.device):
            continue
        kept = [each for each in served["kept"] if is_within(each, path)]
        # `status` goes by the mount table, so a failure shows as a root that only `run` sees.
        with contextlib.suppress(OSError):
            if os.geteuid() == 0:
                binds.show({path: root["source"]}, kept, [])
            # A `run` may be using the root through the workspace's FUSE connection. An extra mount would have
            # a separate kernel cache, so the two could disagree.
            elif not kept and not recorder.sessions.runs:
                workspace.kernel.add_extra_mount(path)


def root_statuses(workspace: Workspace) -> list[api.RootStatus]:
    roots, device = workspace.recorder.roots, workspace.kernel.device
    found: list[api.RootStatus] = [
        {"path": path, "recorded": "always" if binds.is_shown(path, device) else "run"}
        for path in roots.shown
    ]
    return found + [{"path": path, "recorded": "missing"} for path in roots.missing().values()]
