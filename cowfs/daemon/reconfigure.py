"""Compares settings with a live mount's: `mount` needs the same ones, and `restart` may change some."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from cowfs import settings
from cowfs.errors import CowfsError
from cowfs.linux import served_user
from cowfs.linux.threads import inside_the_mount
from cowfs.protocol import params
from cowfs.settings import Settings
from cowfs.workspace.workspace import Workspace

# A restart cannot change these: they are mount options, or they identify the store and the socket.
_FIXED = ("store", "socket", "allow_other", "accelerator", "guest_uid", "also")


def settings_of(fields: Mapping[str, Any]) -> Settings:
    """Builds Settings from JSON.

    Unknown keys are ignored, as another version of cowfs may have written it.
    """
    names = {field.name for field in dataclasses.fields(Settings)}
    known: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in fields.items() if k in names
    }
    return Settings(**known)


def _differences(workspace: Workspace, wanted: Settings) -> list[str]:
    present = workspace.settings
    same_places = {"store": workspace.store.directory, "socket": workspace.kernel.socket}
    return [
        name
        for name, value in dataclasses.asdict(wanted).items()
        if value != getattr(present, name)
        and name != "adopt"
        # fuse.conf may have come to allow it since the mount was made.
        and not (name == "allow_other" and value and settings.lets_others_in_by_default())
        and not (name in same_places and value in (None, same_places[name]))
    ]


def require_same_settings(workspace: Workspace, fields: Mapping[str, Any]) -> None:
    if differing := _differences(workspace, settings_of(fields)):
        raise CowfsError(
            "already_mounted",
            f"cowfs is already mounted over {workspace.path}, with another {', '.join(differing)}",
            "`cowfs unmount` it first to change that"
            if set(differing) & set(_FIXED)
            else "`cowfs status` shows its settings; `cowfs restart` with those flags changes them",
        )


def next_settings(
    workspace: Workspace, flags: Mapping[str, Any], given: params.Restart
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The next daemon's flags and settings. The config file is read again, and earlier flags hold."""
    flags = {**flags, **given.flags}
    earlier = dict(os.environ)
    os.environ.update({name: value for name, value in given.variables.items() if _may_be_set(name)})
    try:
        with inside_the_mount():
            wanted = settings.load(workspace.path, flags)
        if fixed := [name for name in _differences(workspace, wanted) if name in _FIXED]:
            raise CowfsError(
                "bad_setting",
                f"{', '.join(fixed)} cannot change while {workspace.path} is mounted",
                "`cowfs unmount` it, then `cowfs mount` it with the new setting",
            )
    except CowfsError:
        os.environ.clear()
        os.environ.update(earlier)
        raise
    return flags, dataclasses.asdict(dataclasses.replace(wanted, allow_other=workspace.settings.allow_other))


def _may_be_set(variable: str) -> bool:
    if served_user.user():
        return variable == served_user.PREFERENCES_VARIABLE
    return variable.startswith("COWFS_") and variable != "COWFS_HOME"
