"""Sentences that the service and the front ends both say."""

from collections.abc import Mapping


def interruption(restore: Mapping[str, object]) -> str:
    """Of an `api.Restore`."""
    state = "was taken back" if restore["ended"] else "will be taken back by the next mount or restore"
    return (
        f"restore {restore['ref']} ({restore['label']}) was interrupted and {state}, "
        f"so it changes nothing: run the {restore['action']} again"
    )
