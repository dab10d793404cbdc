"""Finds out, a few files at a time, whether a past state has no extended attributes at all."""

import os
from collections.abc import Iterator
from itertools import islice
from stat import S_ISDIR

from cowfs.errors import CowfsError
from cowfs.past.state import PastFile, PastState


class XattrSearch:
    """Ends at the first file that has an xattr or cannot be read."""

    def __init__(self, state: PastState) -> None:
        self.has_ruled_them_out = False
        self._steps = self._search(state)

    def advance(self, files: int) -> None:
        for _ in islice(self._steps, files):
            pass

    def _search(self, state: PastState) -> Iterator[PastFile]:
        try:
            waiting = list(state.ask([os.fsencode(root["name"]) for root in state.description["roots"]]))
            while waiting:
                entry = waiting.pop()
                if S_ISDIR(entry.info.st_mode):
                    settled, unsure = state.listing(entry)
                    waiting += *settled, *state.ask(unsure)
                if state.xattrs(entry):
                    return
                yield entry
        except (CowfsError, OSError):
            return
        self.has_ruled_them_out = True
