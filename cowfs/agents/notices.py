"""Notices that a model gets without asking: files were restored, changes were refused, or work was destroyed.

They state facts and give no orders, because harnesses treat orders in a tool's result as prompt injection.
"""

import re

from cowfs.agents import wording
from cowfs.agents.calls import Call
from cowfs.protocol import api
from cowfs.text.secrets import mask_contents

MANY_FILES = 10
_MAX_PATHS = 20
_MAX_EXAMPLES = 5
# Claude Code passes on 10,000 characters, and an escaped name can be twelve times its length.
_MAX_LIST = 3_500
_MAX_REJECTED_LINES = 30
_RUNS_GIT = re.compile(r"\bgit\s")
_WHY_REFUSED = {
    "protected": "The user has protected them on purpose. It is no fault to work around, and every other "
    "route is refused too. Only the user can change them:",
    "cowfs": "They are protected on purpose, as the user needs them in order to undo:",
    "locked": "A program of the user's has them locked, and changing them now would corrupt its data. "
    "They can be changed once the user has stopped it:",
}


def pending(call: Call, session: str, step: str | None, stale: bool) -> str | None:
    # Ask for the stale files last. The daemon reports them only once, so a later failure would lose them.
    found = []
    if step:
        shown: api.Show = call("show", {"ref": step, "limit": 1, "only_copies": False})
        found += [_refusals(shown.get("refused", [])), _losses(call, step, shown)]
    found.append(_stale_files(call, session) if stale else None)
    return "\n\n".join(filter(None, found)) or None


def for_the_person(call: Call, turn: int) -> str | None:
    """The line that a harness shows when a turn ends, if the turn put anything at stake."""
    shown: api.Show = call("show", {"ref": turn, "limit": 1})
    if not (clauses := wording.at_stake(shown)):
        return None
    advice = (
        f"`cowfs undo {turn}` takes it back" if shown["coverage"] == "full" else "some of it was not saved"
    )
    return f"cowfs: turn {turn} {'; '.join(clauses)}. `cowfs show {turn}` has the details; {advice}."


def _losses(call: Call, step: str, shown: api.Show) -> str | None:
    # Editing a file is the model's job. An overwrite is news to it only if git did it, as `git restore` does.
    runs_git = bool(_RUNS_GIT.search(shown["label"]))
    if shown["counts"]["deleted"] or (runs_git and shown["counts"]["modified"]):
        shown = call("show", {"ref": step, "limit": 1})
        shown["only_copies_counts"]["overwritten"] *= runs_git
    lines = [f"cowfs: step {step} {clause}." for clause in wording.at_stake(shown)]
    lines += _mass_deletion(call, step, shown)
    if not lines or not call("status", {})["settings"]["notices"]:
        return None
    if shown["coverage"] != "none":
        which = "that" if shown["coverage"] == "full" else "what was saved"
        lines.append(f'If that was not intended, the cowfs undo tool with ref "{step}" brings {which} back.')
    return "\n".join(lines + wording.gaps(shown["gaps"][:3]))


def _listed(paths: list[str]) -> list[str]:
    lines: list[str] = []
    for path in paths:
        lines.append(f"  {wording.quoted(path)}")
        if sum(map(len, lines)) > _MAX_LIST:
            return lines[:-1]
    return lines


def _stale_files(call: Call, session: str) -> str | None:
    stale: api.Stale = call("stale", {"session": session, "limit": _MAX_PATHS})
    if not stale["total"]:
        return None
    lines = [
        f"cowfs: {wording.plural(stale['total'], 'path')} changed on disk through an undo or restore that "
        "you did not make. Any copy of them earlier in this conversation is stale until it is read again."
    ]
    listed = _listed(stale["restored"] + stale["removed"])
    restored, removed = listed[: len(stale["restored"])], listed[len(stale["restored"]) :]
    lines += ["Restored:", *restored] if restored else []
    lines += ["Removed:", *removed] if removed else []
    lines += wording.and_more(len(listed), stale["total"]) + wording.git(stale.get("git", []))
    return "\n".join(lines + _rejected_lines(stale.get("rejected", [])))


def _rejected_lines(files: list[api.FileDiff]) -> list[str]:
    """Describes the hunks that the user took back. In these hunks `-` marks the lines that were rejected."""
    lines = []
    for file in files:
        path = wording.quoted(file["path"])
        if not file.get("hunks"):
            lines.append(f"The user rejected a part of the change to {path}, and kept the rest.")
        for hunk in file.get("hunks", []):
            lines.append(
                f"The user rejected one change to {path}, near line {hunk['new_start']}. "
                "Lines with - are gone, and lines with + are back:"
            )
            # The context is masked too, since it may hold the line that announces a private key.
            texts = mask_contents("\n".join(line[1:1000] for line in hunk["lines"]), file["path"]).split("\n")
            lines += [
                f"  {line[0]} {wording.quoted(text, 120)}"
                for line, text in zip(hunk["lines"], texts, strict=False)
                if line[0] in "+-"
            ]
    shown = lines[:_MAX_REJECTED_LINES]
    while sum(map(len, shown)) > _MAX_LIST:
        shown.pop()
    return shown + wording.and_more(len(shown), len(lines))


def _deleted_files(call: Call, ref: str, total: int) -> list[str]:
    asked = {"ref": ref, "limit": total, "only_copies": False, "mark_rebuildable": True}
    changes: list[api.Change] = call("show", asked)["changes"]
    return [
        each["path"]
        for each in changes
        if each["kind"] == "deleted" and each["type"] != "directory" and not each.get("rebuildable")
    ]


def _refusals(refused: list[api.Refusal]) -> str | None:
    lines = []
    for cause, why in _WHY_REFUSED.items():
        if paths := list(dict.fromkeys(each["path"] for each in refused if each["cause"] == cause)):
            listed = _listed(paths[:_MAX_EXAMPLES])
            lines += [f"cowfs refused to change these paths. {why}", *listed]
            lines += wording.and_more(len(listed), len(paths))
    return "\n".join(lines) or None


def _mass_deletion(call: Call, step: str, in_step: api.Show) -> list[str]:
    if in_step["counts"]["deleted"] < MANY_FILES or in_step["undone"]:
        return []
    turn = step.partition(".")[0]
    in_turn: api.Show = call("show", {"ref": turn, "limit": 1, "only_copies": False})
    if in_turn["counts"]["deleted"] < MANY_FILES:
        return []
    # A turn's net changes leave out whatever the turn itself created.
    older = set(_deleted_files(call, turn, in_turn["total"]))
    lost = [path for path in _deleted_files(call, step, in_step["total"]) if path in older]
    if len(lost) < MANY_FILES or len(lost) <= in_step["only_copies_counts"]["deleted"]:
        return []
    examples = _listed(lost[:_MAX_EXAMPLES])
    return [
        f"cowfs: step {step} deleted {len(lost):,} files that existed before this turn:",
        *examples,
        *wording.and_more(len(examples), len(lost)),
    ]
