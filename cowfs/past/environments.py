"""Recognises a copied virtual environment that would still run or import the original's files."""

import os
from contextlib import suppress
from pathlib import Path

MARKER = b"pyvenv.cfg"
# Installers write absolute paths into scripts, and into the files that make an install editable.
_PLACES = (
    "bin/*",
    "lib/*/site-packages/*.pth",
    "lib/*/site-packages/*.egg-link",
    "lib/*/site-packages/__editable__*.py",
)
_BYTES_READ = 1 << 14


def leads_to(environment: Path, original: str) -> bool:
    """Whether the environment names the directory `original`, or a path in it."""
    names = [os.fsencode(original) + end for end in (b"/", b"\n", b"'", b'"')]
    for path in (path for pattern in _PLACES for path in environment.glob(pattern)):
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    start = file.read(_BYTES_READ) + b"\n"
                if any(name in start for name in names):
                    return True
    return False
