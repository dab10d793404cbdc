"""Takes back a change to git's configuration, section by section."""

import re

_SECTION = re.compile(rb"^(?=[ \t]*\[)", re.MULTILINE)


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
