"""Decides from a path whether a file holds credentials."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

_BACKUP_ENDING = r"(?:\.~\d+~|~|[._-](?:bak|backup|old|orig|save|tmp|copy)\d*|\.\d+| copy| \(\d+\))$"
_EDITORS_COPY = r"#(.+)#|\.(.+)\.sw[a-p]"


def backed_up(path: str) -> str | None:
    """The file that `path` is named as a backup of, such as `.env` for `.env~`. Give it in lower case."""
    directory, slash, name = path.rpartition("/")
    copy = re.fullmatch(_EDITORS_COPY, name)
    original = (copy[1] or copy[2]) if copy else re.sub(_BACKUP_ENDING, "", name)
    return directory + slash + original if original and original != name else None


def _telling_component(pattern: str) -> str:
    """A glob for a name that each matching path has. For `**/.gnupg/*`, that is `.gnupg`."""
    names = reversed(pattern.rstrip("/ ").split("/"))
    # fnmatch reads escapes and character classes differently from git.
    return next((name for name in names if name.strip("*") and not set(name) & set("\\[]")), "*")


class SecretNames:
    """Matches gitignore patterns in any letter case, and the backups that editors make of such files."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [pattern.lower() for pattern in patterns]

    @cached_property
    def _matches(self) -> Callable[[str], bool]:
        from pathspec import GitIgnoreSpec

        return GitIgnoreSpec.from_lines(self._patterns).match_file

    @cached_property
    def _may_match(self) -> Callable[[str], object]:
        """Tests one name against one component of every pattern at once.

        pathspec tries its patterns one by one, which is too slow for a turn of 100,000 files.
        """
        globs = (_telling_component(each) for each in self._patterns if not each.startswith("!"))
        return lru_cache(maxsize=1024)(re.compile("|".join(map(fnmatch.translate, globs))).match)

    def __call__(self, path: str) -> bool:
        name: str | None = path.lower()
        while name and not (any(map(self._may_match, name.split("/"))) and self._matches(name)):
            name = backed_up(name)
        return bool(name)
