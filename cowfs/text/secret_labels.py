"""Masks the values in a prompt or a command that mentions a secret file, as in `sed -i s/OLD/NEW/ .env`.

Such values need no telling name or form, so everything that the label quotes, assigns or prints is masked.
"""

import re
from collections.abc import Callable, Iterable

from cowfs.text.secrets import MASK

IsSecret = Callable[[str], bool]

_PATH = r"[\w.~/@+-]*[\w~]"
# `shlex.join` spells a single quote inside single quotes this way. One private character stands in for it.
_NESTED_QUOTE, _STAND_IN = "'\"'\"'", "\ue000"
# An apostrophe inside a word opens nothing, and a label may be cut inside its quotes.
_QUOTED = rf"""(?s)(?<!\w)(\\"|["'`{_STAND_IN}])((?:(?!\1)(?:\\.|.))*)(\1|$)"""
_HERE_DOCUMENT = r"""(?s)(<<-?\s*\W?(\w+)[^\n]*\n).+?(?=\n\s*\2\b|$)"""
_SUBSTITUTION = r"(?<![\w./-])s([/|#,:@!])(?:(?!\1)[^\n])+\1(?:(?!\1)[^\n])*\1"
_ASSIGNMENT = r"""(?<=\w=)[^\s"'`;|&<>\ue000]+|(?<=<<<)\s*[^\s;|&<>]+"""
# These commands take text, where most take file names.
_TEXT_COMMAND = (
    r"""((?:^|[;|&(\n]|\$ |: )\s*(?:sudo )?(?:echo|printf|[ef]?grep|rg|sed|awk|perl|sd|dotenv)[ ])"""
    r"([^;|&<>\n]*)"
)
_SHORTEST_VALUE = 4


def mentions_a_secret_file(label: str, is_secret: IsSecret) -> bool:
    return any(map(is_secret, set(re.findall(_PATH, label))))


def mask_arguments(label: str, is_secret: IsSecret) -> str:
    """Masks quoted text, assigned values, here-documents and the arguments of commands such as `echo`."""

    def quoted(match: re.Match[str]) -> str:
        opening, inside, closing = match.groups()
        # Quotes around the file's name hold that name, or a script for `sh -c` or `python -c`.
        kept = masked(inside) if mentions_a_secret_file(inside, is_secret) else inside and MASK
        return opening + kept + closing

    def argument(word: re.Match[str]) -> str:
        is_kept = word[0].startswith("-") or MASK in word[0] or mentions_a_secret_file(word[0], is_secret)
        return word[0] if is_kept else MASK

    def masked(text: str) -> str:
        text = re.sub(_QUOTED, quoted, text)
        text = re.sub(_SUBSTITUTION, rf"s\1{MASK}\1{MASK}\1", text)
        text = re.sub(_ASSIGNMENT, lambda value: value[0] if is_secret(value[0]) else MASK, text)
        return re.sub(_TEXT_COMMAND, lambda found: found[1] + re.sub(r"\S+", argument, found[2]), text)

    label = re.sub(_HERE_DOCUMENT, rf"\1{MASK}", label.replace(_NESTED_QUOTE, _STAND_IN))
    return masked(label).replace(_STAND_IN, _NESTED_QUOTE)


def values_in(contents: str) -> set[str]:
    """What a secret file assigns, in the forms `NAME=value` and `name: value`, or holds alone on a line."""
    found = set()
    for line in contents.splitlines():
        if not line.lstrip().startswith(("#", "[")):
            value = re.split(r"[=:]", line, maxsplit=1)[-1].partition(" #")[0]
            found.add(value.strip(" \t\"',;\ufeff"))
            found.update(re.findall(r"""[=:]\s*["']([^"']+)""", line))
    return {value for value in found if len(value) >= _SHORTEST_VALUE} - {"true", "false", "null"}


def mask_values(label: str, values: Iterable[str]) -> str:
    for value in sorted((each for each in values if each in label), key=len, reverse=True):
        label = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", MASK, label)
    return label


def mask_words(label: str, is_secret: IsSecret) -> str:
    """Masks every word but the first, short ones and secret files' names.

    This is the fallback when the secret file's values are unknown.
    """

    def word(found: re.Match[str]) -> str:
        is_kept = found.start() == 0 or MASK in found[0] or mentions_a_secret_file(found[0], is_secret)
        return found[0] if is_kept else MASK

    return re.sub(rf"\S{{{_SHORTEST_VALUE},}}", word, label)
