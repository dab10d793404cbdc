"""Numbers, times and names as a person reads them."""

import os
import shlex
import time

from cowfs.text.notices import shortened as shortened


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def size(count: int) -> str:
    from humanfriendly import format_size  # type: ignore[import-untyped]

    return str(format_size(count, binary=True))


def moment(seconds: float) -> str:
    """Local time, with the date unless it is today's."""
    then = time.localtime(seconds)
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", then)


def titled(ref: int | str, label: str = "") -> str:
    """`turn 7 (label)`, `step 7.2`, `restore r3` or `checkpoint good`."""
    ref = str(ref)
    if ref.isdecimal():
        noun = "turn"
    elif ref.replace(".", "", 1).isdecimal():
        noun = "step"
    elif ref.startswith("r") and ref[1:].isdecimal():
        noun = "restore"
    elif ref.startswith("session:"):
        return ref.replace(":", " ", 1)
    elif ".." in ref or ref.startswith("@"):
        noun = "range" if ".." in ref else "time"
    else:
        noun = "checkpoint"
    return f"{noun} {ref} ({shortened(label)})" if label and label != ref else f"{noun} {ref}"


def shell_word(text: str) -> str:
    """`text` as one word that bash and zsh read back exactly, even with control characters in it."""
    if text.isprintable():
        return shlex.quote(text)
    plain = bytes(range(32, 127)).translate(None, b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"
