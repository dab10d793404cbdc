"""Locates cowfs's own installation and stores: the files that agents must not change, because `cowfs undo`
needs them.
"""

import os
import shutil
import sys

import msgspec

import cowfs
from cowfs import settings

_PIPX_LAUNCHER = "~/.local/bin/cowfs"  # uv's too


def directories() -> list[str]:
    """Returns the directories of the stores, the package, its libraries and its Python, with symlinks
    unresolved.
    """
    libraries = os.path.dirname(os.path.dirname(msgspec.__file__))
    return [settings.state_home(), os.path.dirname(cowfs.__file__), libraries, sys.prefix, sys.base_prefix]


def settings_directory() -> str:
    """Returns the config file's directory, even if it does not exist: an agent could create a config file
    that names commands to run.
    """
    return os.path.dirname(settings.config_path())


def on_the_way(also_to: list[str]) -> set[str]:
    """Returns every file, directory and symlink that is looked up to start cowfs or to reach `also_to`."""
    launchers = [sys.executable, shutil.which("cowfs"), os.path.expanduser(_PIPX_LAUNCHER)]
    ends = [
        *directories(),
        *also_to,
        settings.config_path(),
        *filter(os.path.lexists, filter(None, launchers)),
    ]
    return {place for end in ends for place in settings.places_on_the_way(os.path.abspath(end))}
