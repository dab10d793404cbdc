"""Turns the settings on a command line into flags for a daemon, which runs in another directory."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cowfs.cli.invocation import Invocation, absolute
from cowfs.locate import current_directory


def given_settings(call: Invocation, options: Mapping[str, Any]) -> dict[str, object]:
    """Only the flags that were given, so that variables and the config file decide the rest."""
    flags = {**options, "store": call.store, "socket": options["socket"] and absolute(options["socket"])}
    if options.get("protect"):
        flags["protect"] = _protect_patterns(options["protect"], call.directory)
    return {name: value for name, value in flags.items() if value is not None}


def _protect_patterns(values: Sequence[str], directory: str) -> list[str]:
    """Rewrites `--protect` values that were typed in `directory`.

    The daemon reads a relative value from the top of the workspace, so a value that names a path is made
    absolute.
    """
    return [line for value in values for line in _lines(value, directory)]


def _lines(value: str, directory: str) -> Iterator[str]:
    sign, text = ("!", value[1:]) if value.startswith("!") else ("", value)
    if text.split("/")[0] in (".", ".."):
        # With `mount DIR`, a shell completes the path from outside DIR.
        places = (each for each in (directory, current_directory()) if _matches(text, each))
        yield sign + os.path.normpath(os.path.join(next(places, directory), text))
        return
    yield value
    if not text.startswith(("/", "~")) and "**" not in text and (found := _matches(text, directory)):
        # A pattern with a slash inside is anchored at the top. Any other matches here already, but the
        # daemon must be told where a symlink is in order to protect its target.
        if "/" in text.rstrip("/"):
            yield sign + os.path.join(directory, text)
        else:
            yield from (sign + path for path in found if os.path.islink(path))


def _matches(text: str, directory: str) -> list[str]:
    names = {text, *glob.glob(text, root_dir=directory, include_hidden=True)}
    paths = (os.path.join(directory, name).rstrip("/") for name in names)
    return sorted(filter(os.path.lexists, paths))
