"""The line in a shell's start-up file that loads the code from `cowfs shell-init`."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cowfs.agents.install.edits import MARK

SHELLS = ("bash", "zsh", "fish")
_AFTER_A_NEW_BREAK = ", as was the line break before it"
_OUR_LINE = re.compile(
    rf"\n[^\n]*# {MARK}{_AFTER_A_NEW_BREAK}\r?\n\Z|^[^\n]*# {MARK}({_AFTER_A_NEW_BREAK})?\r?(\n|\Z)", re.M
)
_ANY_LINE = re.compile(r"""^[^#\n]*cowfs['"]?\s+shell-init\b""", re.M)


def users_shell() -> str:
    return os.path.basename(os.environ.get("SHELL") or "bash")


def file_of(shell: str) -> Path:
    if shell == "fish":
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "fish/config.fish")
    return (
        Path(os.environ.get("ZDOTDIR") or Path.home(), ".zshrc")
        if shell == "zsh"
        else Path.home() / ".bashrc"
    )


def quoted(shell: str, words: Sequence[str]) -> str:
    """Joins words into a command for that shell. In fish, a backslash is special even in single quotes."""
    return shlex.join(word.replace("\\", "\\\\") if shell == "fish" else word for word in words)


@dataclass
class StartUpLine:
    """The edit of a start-up file. A line that the user wrote for the same purpose is left as it is."""

    shell: str
    command: Sequence[str]

    def line(self) -> str:
        """PATH may not be complete yet when the line runs, and it must be harmless once cowfs is gone."""
        printing = quoted(self.shell, [*self.command, "shell-init", self.shell])
        loading = f"{printing} | source" if self.shell == "fish" else f'eval "$({printing})"'
        return f"test ! -x {quoted(self.shell, self.command[:1])} || {loading}"

    def add(self, text: str) -> str:
        if "\0" in text:
            raise ValueError("it is not UTF-8 text")
        rest = self.remove(text)
        if _ANY_LINE.search(rest) or f"{self.line()}  # {MARK}" in text:
            return text
        if rest and not rest.endswith("\n"):
            return f"{rest}\n{self.line()}  # {MARK}{_AFTER_A_NEW_BREAK}\n"
        return f"{rest}{self.line()}  # {MARK}\n"

    def remove(self, text: str) -> str:
        return _OUR_LINE.sub("", text)
