"""Applies the settings that keep files, or their contents, out of the history."""

import os
from collections.abc import Callable, Sequence

from cowfs.settings import Settings
from cowfs.store.reasons import Reason
from cowfs.text.secret_names import SecretNames


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns).match_file


class Policy:
    """The settings `exclude`, `secret_contents`, `max_file_size` and `when_full`, as the gate uses them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._excluded = matcher(settings.exclude) if settings.exclude else None
        self.skips_secrets = settings.secret_contents == "skip"
        self.looks_at_paths = bool(settings.exclude) or self.skips_secrets
        self.max_file_size = settings.max_file_size
        self.writes_on_when_full = settings.when_full == "unrecorded"
        self.secret_names = SecretNames(settings.secret_patterns)

    def is_excluded(self, path: bytes, is_directory: bool) -> bool:
        return bool(self._excluded and self._excluded(os.fsdecode(path + b"/" if is_directory else path)))

    def may_exclude_more(self, directory: bytes, destination: bytes) -> bool:
        """Whether a pattern could match below `destination` what it does not match below `directory`."""
        names_directories = any("/" in pattern.rstrip("/") for pattern in self._settings.exclude)
        return directory != destination and (names_directories or self.is_excluded(destination, True))

    def is_secret(self, path: bytes) -> bool:
        """Whether this path looks secret.

        It ignores the file's earlier names, which `history.secrecy` also checks.
        """
        return self.secret_names(os.fsdecode(path))

    def withholds(self, path: bytes) -> Reason:
        """Why this file's contents must stay out of the store, if they must."""
        if self.skips_secrets and self.is_secret(path):
            return Reason.SECRET
        return Reason.EXCLUDED if self.is_excluded(path, False) else Reason.NONE
