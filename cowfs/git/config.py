"""Reads git's configuration files with their includes, and merges versions of one. See git-config(1)."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import NamedTuple

from dulwich.config import ConfigFile
from dulwich.ignore import Pattern

_DEEPEST_INCLUDE = 10  # git's own limit
_MOST_SETTINGS = 100_000  # Files that include each other many times would otherwise take for ever.
_SECTION = re.compile(rb"^(?=[ \t]*\[)", re.MULTILINE)


class ConfigSetting(NamedTuple):
    """One line of a configuration file. `section` and `name` are in lower case."""

    section: bytes
    subsection: bytes
    name: bytes
    value: bytes


class IncludeContext(NamedTuple):
    """The facts about a repository that an `includeIf` condition can test."""

    git_directories: Sequence[bytes]  # its absolute path, as it was found and with symlinks resolved
    branch: bytes | None
    remote_urls: Sequence[bytes] = ()


def parse(config: bytes) -> list[ConfigSetting]:
    """The settings in the file's order, without following includes. Malformed sections are skipped."""
    found: list[ConfigSetting] = []
    # dulwich joins sections of the same name, which loses their order, so it gets one at a time.
    for text in _SECTION.split(config):
        with suppress(ValueError):
            parsed = ConfigFile.from_file(io.BytesIO(text), expand_includes=False)
            for header in parsed.sections():
                section, subsection = header[0].lower(), b"".join(header[1:])
                found += (
                    ConfigSetting(section, subsection, name.lower(), value)
                    for name, value in parsed.items(header)
                )
    return found


def read_settings(
    files: Sequence[bytes], read: Callable[[bytes], bytes | None], context: IncludeContext
) -> list[ConfigSetting]:
    """The settings of `files` and of all that they include. A later setting overrides an earlier one.

    dulwich can follow includes, but it looks their paths up on the disk. Here only `read` touches the disk.
    """
    parsed = cache(lambda file: parse(read(file) or b""))

    def expand(file: bytes, context: IncludeContext, depth: int) -> Iterator[ConfigSetting]:
        for setting in parsed(file):
            yield setting
            if depth < _DEEPEST_INCLUDE and _includes_a_file(setting, file, context):
                included = os.path.join(os.path.dirname(file), os.path.expanduser(setting.value))
                yield from expand(included, context, depth + 1)

    def read_all(context: IncludeContext) -> list[ConfigSetting]:
        return [each for file in files for each in islice(expand(file, context, 0), _MOST_SETTINGS)]

    # A `hasconfig` condition also sees the remotes that are defined after it, so this takes two passes.
    urls = [each.value for each in read_all(context) if (each.section, each.name) == (b"remote", b"url")]
    return read_all(context._replace(remote_urls=urls))


def _includes_a_file(setting: ConfigSetting, file: bytes, context: IncludeContext) -> bool:
    if setting.name != b"path":
        return False
    if setting.section != b"includeif":
        return (setting.section, setting.subsection) == (b"include", b"")
    keyword, _, pattern = setting.subsection.partition(b":")
    below = b"**" if pattern.endswith(b"/") else b""
    if keyword in (b"gitdir", b"gitdir/i"):
        pattern = os.path.expanduser(pattern)
        if pattern.startswith(b"./"):
            pattern = os.path.dirname(file) + pattern[1:]
        pattern = (pattern if pattern.startswith(b"/") else b"**/" + pattern) + below
        spell = bytes.lower if keyword == b"gitdir/i" else bytes
        return any(_matches(spell(pattern), spell(path)) for path in context.git_directories)
    if keyword == b"onbranch":
        return context.branch is not None and _matches(pattern + below, context.branch)
    if keyword == b"hasconfig" and pattern.startswith(b"remote.*.url:"):
        return any(_matches(pattern.partition(b":")[2], url) for url in context.remote_urls)
    return False


def _matches(glob: bytes, text: bytes) -> bool:
    """Conditions use the globs of gitignore(5). The prefix anchors the glob at the start of the text."""
    return Pattern(b"top/" + glob.lstrip(b"/")).matches(b"top/" + text.lstrip(b"/"), True)


def _sections(config: bytes) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    for text in filter(None, _SECTION.split(config)):
        header = text.partition(b"\n")[0].strip()
        found[header] = found.get(header, b"") + text + b"\n" * (not text.endswith(b"\n"))
    return found


def merge(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """`ours` with the changes from `base` to `theirs`; None if both changed one section.

    Git adds each branch's section at the end of the file, where a merge of lines would see them collide.
    """
    was, now, wanted = map(_sections, (base, ours, theirs))
    for header in wanted | was:
        if wanted.get(header) != was.get(header):
            if now.get(header) not in (was.get(header), wanted.get(header)):
                return None
            now[header] = wanted.get(header, b"")
    return b"".join(now.values())
