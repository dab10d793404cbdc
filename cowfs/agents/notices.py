"""Notices that a model gets without asking: files were restored, changes were refused, or many were deleted.

They state facts and give no orders, because harnesses treat orders in a tool's result as prompt injection.
"""

from cowfs.agents import wording
from cowfs.agents.calls import Call
from cowfs.protocol import api

MANY_FILES = 10
_MAX_PATHS = 20
_MAX_EXAMPLES = 5
# Claude Code passes on 10,000 characters, and an escaped name can be twelve times its length.
_MAX_LIST = 3_500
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
        shown: api.Show = call("show", {"ref": step, "limit": 1})
        found += [_refusals(shown.get("refused", [])), _mass_deletion(call, step, shown)]
    found.append(_stale_files(call, session) if stale else None)
    return "\n\n".join(filter(None, found)) or None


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
    return "\n".join(
        lines + wording.and_more(len(listed), stale["total"]) + wording.git(stale.get("git", []))
    )


def _deleted_files(call: Call, ref: str, total: int) -> list[str]:
    changes: list[api.Change] = call("show", {"ref": ref, "limit": total})["changes"]
    return [each["path"] for each in changes if each["kind"] == "deleted" and each["type"] != "directory"]


def _refusals(refused: list[api.Refusal]) -> str | None:
    lines = []
    for cause, why in _WHY_REFUSED.items():
        if paths := list(dict.fromkeys(each["path"] for each in refused if each["cause"] == cause)):
            listed = _listed(paths[:_MAX_EXAMPLES])
            lines += [f"cowfs refused to change these paths. {why}", *listed]
            lines += wording.and_more(len(listed), len(paths))
    return "\n".join(lines) or None


def _mass_deletion(call: Call, step: str, in_step: api.Show) -> str | None:
    if in_step["counts"]["deleted"] < MANY_FILES or in_step["undone"]:
        return None
    turn = step.partition(".")[0]
    in_turn: api.Show = call("show", {"ref": turn, "limit": 1})
    if in_turn["counts"]["deleted"] < MANY_FILES or not call("status", {})["settings"]["notices"]:
        return None
    # A turn's net changes leave out whatever the turn itself created.
    older = set(_deleted_files(call, turn, in_turn["total"]))
    lost = [path for path in _deleted_files(call, step, in_step["total"]) if path in older]
    if len(lost) < MANY_FILES:
        return None
    examples = _listed(lost[:_MAX_EXAMPLES])
    lines = [
        f"cowfs: step {step} deleted {len(lost):,} files that existed before this turn:",
        *examples,
        *wording.and_more(len(examples), len(lost)),
    ]
    if in_step["coverage"] != "none":
        which = "them" if in_step["coverage"] == "full" else "those that were saved"
        lines.append(f'If that was not intended, the cowfs undo tool with ref "{step}" brings {which} back.')
    return "\n".join(lines + wording.gaps(in_step["gaps"][:3]))
