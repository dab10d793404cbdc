"""The files without which `cowfs undo` would not run."""

import os
import shutil
import sys

import msgspec

import cowfs
from cowfs import settings

_PIPX_LAUNCHER = "~/.local/bin/cowfs"  # uv's too


def directories() -> list[str]:
    """The stores, the package, its libraries and its Python, as they are named: not yet resolved."""
    libraries = os.path.dirname(os.path.dirname(msgspec.__file__))
    return [settings.state_home(), os.path.dirname(cowfs.__file__), libraries, sys.prefix, sys.base_prefix]


def settings_directory() -> str:
    """It need not exist: a config file that an agent made could name commands to run."""
    return os.path.dirname(settings.config_path())


def on_the_way(also_to: list[str]) -> set[str]:
    """Each file, directory and symlink that is passed in starting cowfs and reaching these."""
    launchers = [sys.executable, shutil.which("cowfs"), os.path.expanduser(_PIPX_LAUNCHER)]
    ends = [
        *directories(),
        *also_to,
        settings.config_path(),
        *filter(os.path.lexists, filter(None, launchers)),
    ]
    return {place for end in ends for place in settings.places_on_the_way(os.path.abspath(end))}
