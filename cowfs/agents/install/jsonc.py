"""Edits JSON with comments in place: every character outside the edited member stays as it is."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Path = Sequence[str | int]

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


@dataclass
class _Member:
    """The position of one member of an object or array in the text."""

    key: str | int
    start: int
    value: int
    end: int


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Replaces each match with blanks of the same length, so that positions found by `json` hold in the
    original.
    """
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\r\n]", " ", match[0]), text)


class Document:
    """A JSON text with comments that is being edited.

    Raises ValueError if the text is not a JSON object, or if the path to an edit is ambiguous.
    """

    def __init__(self, text: str) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._load(text if _blanked(_COMMENT, text).strip() else f"{text}{self._newline}".lstrip() + "{}\n")
        if not isinstance(self._data, dict):
            raise ValueError("it holds no JSON object")
        indented = re.search(r'^[ \t]+(?=")', self._plain, re.MULTILINE)
        self._indent = indented[0] if indented else "  "

    def _load(self, text: str) -> None:
        self.text = text
        self._uncommented = _blanked(_COMMENT, text)
        self._plain = _blanked(_TRAILING_COMMA, self._uncommented)
        self._data = json.loads(self._plain)

    def get(self, path: Path) -> Any:
        """The value at `path`, or None."""
        value = self._data
        for key in path:
            if isinstance(key, str) and isinstance(value, dict):
                value = value.get(key)
            elif isinstance(key, int) and isinstance(value, list) and key < len(value):
                value = value[key]
            else:
                return None
        return value

    def set(self, path: Path, value: object) -> None:
        """Sets the value at `path`, creating missing containers. An index at the end of a list appends."""
        *above, key = path
        container = self.get(above)
        if container is None:
            self.set(above, [value] if isinstance(key, int) else {key: value})
        elif not isinstance(container, list if isinstance(key, int) else dict):
            expected = "a list" if isinstance(key, int) else "an object"
            raise ValueError(f"{'.'.join(map(str, above))} is not {expected}")
        elif (member := self._member(path)) is None:
            self._insert(above, key, value)
        elif self.get(path) != value:
            self._splice((member.value, member.end, self._render(value, self._margin(member.start))))

    def remove(self, path: Path) -> None:
        member, parent = self._find(path), self._find(path[:-1])
        start, end = member.start, member.end
        comma = self._comma_after(member)
        if comma is None and (earlier := [each for each in self._members(parent) if each.end <= start]):
            comma = self._comma_after(earlier[-1])
        if comma == end:
            comma, end = None, end + 1
        # Joining what follows to the line before could put it inside a // comment.
        ends_line = self.text[end:].lstrip(" \t").startswith(("\r", "\n"))
        start = len(self.text[:start].rstrip(None if ends_line else " \t"))
        self._splice((start, end, ""), *([] if comma is None else [(comma, comma + 1, "")]))
        if self.is_empty(path[:-1]):
            parent = self._find(path[:-1])
            self._splice((parent.value + 1, parent.end - 1, ""))

    def is_empty(self, path: Path) -> bool:
        """Whether the container at `path` holds nothing, not even a comment."""
        if self.get(path) not in ({}, []):
            return False
        member = self._find(path)
        return not self.text[member.value + 1 : member.end - 1].strip()

    def _insert(self, path: Path, key: str | int, value: object) -> None:
        parent = self._find(path)
        members = self._members(parent)
        closer = parent.end - 1
        at = len(self.text[:closer].rstrip())
        name = f"{json.dumps(key)}: " if isinstance(key, str) else ""
        on_one_line = "\n" not in self.text[parent.value : closer]
        if members and on_one_line:
            added = f" {name}{json.dumps(value, ensure_ascii=False)}"
        else:
            outer = self._margin(parent.start)
            margin = (self._margin(members[-1].start) if members else "") or outer + self._indent
            added = f"{self._newline}{margin}{name}{self._render(value, margin)}"
            added += self._newline + outer if on_one_line else ""
        if not members:
            self._splice((at, at, added))
        elif self._comma_after(members[-1]) is not None:
            self._splice((at, at, f"{added},"))
        else:
            end = members[-1].end
            self._splice((end, at, f",{self.text[end:at]}{added}"))

    def _render(self, value: object, margin: str) -> str:
        text = json.dumps(value, indent=self._indent, ensure_ascii=False)
        return text.replace("\n", self._newline + margin)

    def _margin(self, offset: int) -> str:
        line = self.text[self.text.rfind("\n", 0, offset) + 1 : offset]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _splice(self, *edits: tuple[int, int, str]) -> None:
        text = self.text
        for start, end, new in sorted(edits, reverse=True):
            text = text[:start] + new + text[end:]
        self._load(text)

    def _comma_after(self, member: _Member) -> int | None:
        rest = self._uncommented[member.end :].lstrip()
        return len(self.text) - len(rest) if rest.startswith(",") else None

    def _skip(self, offset: int) -> int:
        separators = _SEPARATORS.match(self._plain, offset)
        return separators.end() if separators else offset

    def _members(self, container: _Member) -> list[_Member]:
        members: list[_Member] = []
        start = self._skip(container.value + 1)
        while start < container.end - 1:
            key, value = len(members), start
            if self._plain[container.value] == "{":
                key, after_key = _DECODER.raw_decode(self._plain, start)
                value = self._skip(after_key)
            members.append(_Member(key, start, value, _DECODER.raw_decode(self._plain, value)[1]))
            start = self._skip(members[-1].end)
        return members

    def _member(self, path: Path) -> _Member | None:
        if not path:
            return _Member("", self._skip(0), self._skip(0), len(self._plain.rstrip()))
        found = [member for member in self._members(self._find(path[:-1])) if member.key == path[-1]]
        if len(found) > 1:
            raise ValueError(f"it has the key {json.dumps(path[-1])} twice")
        return found[0] if found else None

    def _find(self, path: Path) -> _Member:
        if (member := self._member(path)) is None:
            raise KeyError(path)
        return member
