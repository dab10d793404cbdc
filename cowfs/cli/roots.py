"""The command line's handling of further roots, the directories outside the workspace that `--also` records.

It mounts them for the command that `cowfs run` starts, and prints their paths as `~/.bashrc` rather than
relative to the workspace.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from cowfs.cli.output.phrases import shell_word
from cowfs.client import Client
from cowfs.errors import CowfsError
from cowfs.locate import find_mount, is_within, outside_git_directory
from cowfs.protocol import api

_PATH_FIELDS = frozenset({"path", "from", "paths", "quarantined", "still_held", "repository"})


def ask_for(client: Client, flags: Mapping[str, Any]) -> api.Roots:
    """Asks the daemon to serve the further roots of its settings and of `flags`.

    Returns those that are not yet mounted in this process's namespace.
    """
    from cowfs.linux import binds

    served: api.Roots = client.call("roots", flags)
    mount = find_mount(client.directory)
    served["roots"] = [
        root for root in served["roots"] if not (mount and binds.is_shown(root["path"], mount.device))
    ]
    return served


def workspace_recording(directory: str) -> str | None:
    """The mounted or enabled workspace that holds a directory."""
    from cowfs.daemon import enabled

    if mount := find_mount(directory):
        return mount.workspace
    return next((top for top in enabled.workspaces() if is_within(directory, top)), None)


def unrecorded_git_directory(status: api.Status) -> Iterator[str]:
    """Warns if the workspace is a linked worktree or submodule whose git directory is not recorded."""
    workspace = status["workspace"]
    if not (real := outside_git_directory(workspace)):
        return
    recorded = [
        workspace,
        *(each["path"] for each in status["roots"] if each["recorded"] != "missing"),
    ]
    if any(is_within(real, top) for top in recorded):
        return
    # A directory has one history, so `--also` would fail whenever that other workspace is mounted.
    if other := workspace_recording(real):
        yield (
            f"this worktree's git directory lies in the workspace {other}, which records its commits and "
            f"branches; `cowfs -C {shell_word(other)} log` lists them"
        )
    else:
        yield (
            "this worktree's git directory lies outside it, so commits and branches are not recorded; "
            f"`--also {shell_word(real)}` covers them"
        )


def seen_only_by_run(status: api.Status) -> Iterator[str]:
    for root in status["roots"]:
        if root["recorded"] == "run":
            yield f"{root['path']} is recorded only for commands that `cowfs run` starts"


def enter(served: api.Roots) -> None:
    """Mounts the further roots in a new mount namespace.

    Call it in the process that will become the command: no other process sees these mounts.
    """
    from cowfs.linux import binds, namespaces

    sources = {root["path"]: root["source"] for root in served["roots"]}
    names = ", ".join(sources)
    try:
        namespaces.enter()
        binds.show(sources, served["kept"], served["read_only"])
    except CowfsError as error:
        message = f"{names} cannot be recorded, so the command was not run: {error.message}"
        raise CowfsError(error.code, message, error.hint) from None
    except OSError as error:
        message = (
            f"{names} cannot be recorded, so the command was not run: {error.filename}: {error.strerror}"
        )
        raise CowfsError("mount_failed", message, "`cowfs doctor` says what this machine lacks") from None


def for_people(path: str, workspace: str) -> str:
    """`~/.bashrc` for `../.bashrc`. A path in the workspace stays relative."""
    if path.split("/")[0] != "..":
        return path
    absolute = os.path.normpath(os.path.join(workspace, path))
    home = os.path.realpath(os.path.expanduser("~"))
    return "~" + absolute[len(home) :] if home != "/" and is_within(absolute, home) else absolute


class DisplayClient(Client):
    """A client for text output, which rewrites the paths in each result with `for_people`."""

    _workspace = ""

    def call(self, method: str, params: Mapping[str, object] | None = None, on_progress: Any = None) -> Any:
        return self._respelled(super().call(method, params, on_progress))

    def _respelled(self, value: Any, is_path: bool = False) -> Any:
        if isinstance(value, dict):
            return {name: self._respelled(each, name in _PATH_FIELDS) for name, each in value.items()}
        if isinstance(value, list):
            return [self._respelled(each, is_path) for each in value]
        if is_path and isinstance(value, str) and value.startswith(".."):
            self._workspace = self._workspace or super().call("status")["workspace"]
            return for_people(value, self._workspace)
        return value
