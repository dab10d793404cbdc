"""Interprets a `--protect` value, which may be meant as a gitignore pattern or as a literal path."""

import re

WILDCARD = re.compile(r"[*?\[\\]")
_SPECIAL_IN_A_NAME = re.compile(r"[\[\]\\]|^#| $")


def readings(line: str) -> list[str]:
    """The valid gitignore lines among the line itself and the line with its brackets taken literally.

    To gitignore, `app/[id]/page.tsx` means `app/i/page.tsx` or `app/d/page.tsx`, and `[user-id]` is an error.
    """
    return [
        each for each in dict.fromkeys([line, _SPECIAL_IN_A_NAME.sub(r"\\\g<0>", line)]) if _is_valid(each)
    ]


def _is_valid(line: str) -> bool:
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
