"""Sentences that the service and the front ends both say."""

from collections.abc import Mapping
from typing import Any


def interruption(restore: Mapping[str, Any]) -> str:
    """Of an `api.Restore`."""
    state = "was taken back" if restore["ended"] else "will be taken back by the next mount or restore"
    stranded = ", ".join(restore["stranded"])
    effect = f"but for {stranded}" if stranded else "so it changes nothing"
    return (
        f"restore {restore['ref']} ({restore['label']}) was interrupted and {state}, "
        f"{effect}: run the {restore['action']} again"
    )
