"""The filters of `log` that match text: globs, a part of a path, and a part of a label."""

import os
import re
import time
from collections.abc import Sequence
from fnmatch import translate

from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.review.masking import masked_at_once
from cowfs.text import times
from cowfs.workspace.workspace import Workspace

_WILDCARD = re.compile(rb"[*?\[]")


class PathPatterns:
    """Matches paths against the globs among `paths`, and against a part of a name.

    As in git's pathspecs, `*` also matches a slash, and a glob that matches a directory matches all in it.
    """

    def __init__(self, reader: Reader, paths: Sequence[bytes], name: str | None) -> None:
        # A file that exists is never a glob, although names such as `[id].tsx` look like one.
        globs = [
            os.fsdecode(each) for each in paths if _WILDCARD.search(each) and not reader.live.at_path(each)
        ]
        forms = {form for glob in globs for form in (glob, glob.replace("**/", ""))}
        self._globs = [re.compile(translate(form + below)) for form in forms for below in ("", "/*")]
        self._name = (name or "").strip().casefold()
        self.is_in_use = bool(globs or self._name)

    def matches_a_glob(self, path: bytes) -> bool:
        return any(glob.match(os.fsdecode(path)) for glob in self._globs)

    def has_the_name(self, path: bytes) -> bool:
        return self._name in os.fsdecode(path).casefold()


def has_in_a_label(workspace: Workspace, work: Work, text: str, secrets: bool) -> bool:
    """Whether the label of the turn or of one of its steps holds `text`, in any letter case.

    Masked credentials do not match, or a caller could find them out one letter at a time.
    """
    text = text.casefold()
    return any(
        text in label.casefold() and (secrets or text in masked_at_once(workspace, label).casefold())
        for label in (work.turn.label, *(step.label for step in work.steps))
    )


def earliest(since: str | float | None) -> float:
    """The time that `since` means. As text it may lack the `@` of a REF."""
    return times.parse("@" + since.removeprefix("@"), time.time()) if isinstance(since, str) else since or 0
