"""Reads the operands `[REF] [PATH...]` and `DIR`, and explains the usual mistakes in them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cowfs.cli.invocation import Invocation
from cowfs.cli.output.phrases import shell_word
from cowfs.errors import CowfsError

_NUMBERED = re.compile(r"#?r?\d+(\.\d+)?|last|@.+", re.IGNORECASE)
_SUGGESTED = 5


@contextmanager
def ref_and_paths(call: Invocation, operands: list[str]) -> Iterator[dict[str, object]]:
    """Gives the parameters `ref` and `paths`. Where the REF turns out to be a path, says what to type."""
    if operands and not operands[0]:
        raise CowfsError("usage", "the REF is an empty string", "`cowfs log` lists the turns")
    paths = [call.path(operand) for operand in operands[1:]]
    if len(operands) == 2 and not os.path.lexists(paths[0]):
        _refuse_a_second_ref(call, operands, paths[0])
    try:
        yield {"ref": operands[0] if operands else None, "paths": paths or None}
    except CowfsError as error:
        if error.code == "unknown_ref" and operands:
            raise _path_given_as_ref(call, operands) or error from None
        raise


def begins_with_a_path(call: Invocation, operands: list[str]) -> bool:
    """Whether the first operand is a file that exists or once did. A REF of the same spelling wins."""
    if (
        not operands
        or not (first := operands[0])
        or _NUMBERED.fullmatch(first)
        or first.startswith("session:")
    ):
        return False
    client = call.client()
    if first == ".." or any(each["name"].lower() == first.lower() for each in client.log(n=1)["checkpoints"]):
        return False
    path = call.path(first)
    if os.path.lexists(path) or ("/" in first and ".." not in first.replace("../", "")):
        return True
    return ".." not in first and bool(client.log([path], n=1)["turns"])


@contextmanager
def subject_and_paths(
    call: Invocation, operands: list[str], session: str | None, fork: str | None
) -> Iterator[dict[str, object]]:
    """Like `ref_and_paths`, for a command with `--session` and `--fork`. A fork replaces the REF."""
    if fork is None:
        with ref_and_paths(call, with_any_ref(call, operands) if session else operands) as params:
            yield params
    elif session:
        raise CowfsError("usage", "a fork has no sessions", "give only one of --fork and --session")
    else:
        yield {"fork": fork, "paths": [call.path(operand) for operand in operands] or None}


def with_any_ref(call: Invocation, operands: list[str]) -> list[str]:
    """With `--session NAME` the REF is optional, so this inserts `..` (all turns) before a leading path."""
    if not operands or not operands[0] or _NUMBERED.fullmatch(first := operands[0]):
        return operands
    checkpoints = (each["name"] for each in call.client().log(n=1)["checkpoints"])
    return operands if ".." in first.replace("../", "") or first in checkpoints else ["..", *operands]


def _refuse_a_second_ref(call: Invocation, operands: list[str], path: str) -> None:
    """Refuses `diff 3 5`. Read as a path, `5` would match nothing, and the command would report no change."""
    first, second = operands
    if "/" in second:
        return
    client = call.client()
    is_ref = _NUMBERED.fullmatch(second) or any(
        each["name"] == second for each in client.log(n=1)["checkpoints"]
    )
    if is_ref and not client.log([path], n=1)["turns"]:
        if first.isdecimal() and second.isdecimal() and int(first) > int(second):
            first, second = second, first
        meant = shell_word(f"{first}..{second}")
        hint = f"`cowfs {call.command} {meant}` covers both and all between them"
        if call.command == "restore":
            hint = f"it takes one REF: `cowfs restore {shell_word(first)}`"
        raise CowfsError("usage", f"{operands[1]} is no path here: {meant} was probably meant", hint)


def _path_given_as_ref(call: Invocation, operands: list[str]) -> CowfsError | None:
    path = call.path(operands[0])
    turns = []
    with suppress(CowfsError):
        turns = call.client().log([path])["turns"]
    # Suggest an agent's turn rather than a person's edit, as `undo` itself would choose.
    if turn := max(turns, key=lambda turn: (not turn["undone"], turn["marked"]), default=None):
        words = [os.path.join(".", word) if word.startswith("-") else word for word in operands]
        dry_run = ["--dry-run"] * ("--dry-run" in call.words)
        command = " ".join(map(shell_word, [call.command, str(turn["id"]), *words, *dry_run]))
        hint = f"it changed in turn {turn['id']}: `cowfs {command}`"
    elif os.path.lexists(path):
        hint = "no recorded turn changed it; `cowfs log` lists the turns"
    else:
        return None
    return CowfsError("unknown_ref", f"{operands[0]} is a path, and a REF has to come before it", hint)


def named_workspace(call: Invocation, operand: str) -> str:
    """The real path of a DIR that may be gone."""
    if not operand:
        raise CowfsError("usage", "the directory is an empty string", "`.` names the current one")
    path = os.path.expanduser(operand)
    return os.path.realpath(path if os.path.isabs(path) else os.path.join(call.directory, path))


def similar_paths(call: Invocation, operand: str, command: str) -> str | None:
    """A hint for an operand that is no recorded path, but is a glob or a part of one."""
    if _NUMBERED.fullmatch(operand):
        return None
    with suppress(CowfsError):
        client, path = call.client(), call.path(operand)
        turns = client.log([path], n=1)["turns"] if re.search(r"[*?\[]", operand) else []
        turns = turns or client.log(name=os.path.basename(path), n=1)["turns"]
        if turns and (paths := turns[0].get("paths")):
            top = client.status()["workspace"]
            words = [os.path.relpath(os.path.join(top, each), call.directory) for each in paths[:_SUGGESTED]]
            words = [f"./{word}" if word.startswith("-") else word for word in words]
            ref = [str(turns[0]["id"])] if command == "undo" else []
            which = f"{len(paths):,} such paths" if len(paths) > 1 else "such a path"
            line = " ".join(map(shell_word, [command, *ref, *words]))
            return f"turn {turns[0]['id']} changed {which}: `cowfs {line}`"
    return None
