"""Describes which programs made the changes of a turn that no agent or command marked."""

from collections.abc import Mapping
from typing import Any

_PROGRAMS_NAMED = 3


def phrase(entry: Mapping[str, Any]) -> str:
    """Formats an `api.Writers` as `by nvim, git` or `background work of turn 4, by rm`."""
    programs = entry.get("programs", [])
    names = ", ".join(programs[:_PROGRAMS_NAMED]) + " and others" * (len(programs) > _PROGRAMS_NAMED)
    by = f"by {names or 'an unknown program'}"
    return f"background work of turn {entry['started_by']}, {by}" if entry.get("started_by") else by
