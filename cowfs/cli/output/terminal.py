"""Writes text that is safe to show on a terminal. The hook imports this module, so it imports little."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TextIO

    Span = str | tuple[str, str]  # text, or text and its style

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}


def visible(text: str, keep: str = "") -> str:
    """Escapes control characters and bytes that are not UTF-8, so that a file name cannot send commands to
    the terminal.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else _spelled(char) for char in text)


def _spelled(char: str) -> str:
    is_raw_byte = "\udc80" <= char <= "\udcff"
    return f"\\x{ord(char) & 0xFF:02x}" if is_raw_byte else char.encode("unicode_escape").decode()


class Stream:
    """Standard output or standard error, with escaping, and with colours if it is a terminal."""

    def __init__(self, file: TextIO | None) -> None:
        # Python has no `sys.stdout` where the descriptor was closed.
        self.file = file or open(os.devnull, "w")  # noqa: SIM115
        self.is_terminal = self.file.isatty()
        self.coloured = self.is_terminal and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"

    def line(self, *spans: Span, keep: str = "") -> None:
        """One line. Every span is escaped, apart from the characters in `keep`."""
        parts = []
        for span in spans:
            text, style = (span, "") if isinstance(span, str) else span
            text = visible(text, keep)
            parts.append(f"\x1b[{_STYLES[style]}m{text}\x1b[m" if style and text and self.coloured else text)
        self.write(("".join(parts) + "\n").encode(self.file.encoding, "backslashreplace"))

    def labelled(self, label: str, style: str, text: str) -> None:
        self.line((f"{label}: ", style), text)
        self.flush()

    def json(self, result: object) -> None:
        import json

        self.write(json.dumps(result).encode() + b"\n")

    def write(self, data: bytes) -> None:
        self.file.buffer.write(data)

    def flush(self) -> None:
        self.file.flush()

    def discard(self) -> None:
        """Drops what is buffered, which the interpreter would try to write again as it exits."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def discard_if_unwritable(self) -> None:
        try:
            self.flush()
        except OSError:
            self.discard()
