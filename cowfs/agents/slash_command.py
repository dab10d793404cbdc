"""The `/cowfs` command that a person types inside a harness: its parsing and its replies."""

import difflib
import re
import shlex
from typing import Any, NotRequired, TypedDict

from cowfs.agents import wording
from cowfs.agents.calls import Call
from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.text.secrets import mask_patch

_USAGE = (
    ("list [all]", "the turns of this conversation, or of everyone"),
    ("undo", "take back the last turn that changed files"),
    ("undo 7", "turn 7 of the list, or its step 7.2, or several"),
    ("undo turns 2", "the last two turns"),
    ("undo steps 3", "the last three tool calls that changed files"),
    ("undo [7] file PATH", "one file or directory"),
    ("preview [...]", "what undo would do; `preview redo` likewise"),
    ("redo", "reverse the last undo"),
)
_VERBS = {"list": "list", "log": "list", "undo": "undo", "preview": "preview", "redo": "redo", "help": "help"}
_WAYS_OUT = {
    "merge": "--merge to merge text",
    "skip_conflicts": "--skip-conflicts to leave these",
    "force": "--force to overwrite them",
}
_FLAGS = (
    "--dry-run",
    "--merge",
    "--skip-conflicts",
    "--force",
    "--even-if-busy",
    "--keep-times",
    "--patch",
    "--hunks",
)
_COUNTS = {"steps": "steps", "step": "steps", "turns": "count", "--steps": "steps", "--count": "count"}
_REF = re.compile(r"[0-9]{1,15}(\.[0-9]{1,15})?|r[0-9]{1,15}")
_MAX_PATCH = 200_000
_MOST_LISTED = 10_000
_PATHS_COMPARED = 200
_QUOTING = 'a path with a space or an apostrophe goes in double quotes: `file "my notes.txt"`'


class Reply(TypedDict):
    """The text to show for a command, with the result behind it for plugins that draw their own view."""

    text: str
    is_error: bool
    log: NotRequired[api.Log]
    report: NotRequired[api.Report]


def run(call: Call, line: str, session: str, name: str = "/cowfs", default: str = "list") -> Reply:
    """`name` is what the person typed before `line`, and `default` the verb where `line` has none."""
    try:
        reply = _run(call, _split(line), session, name, default)
    except CowfsError as error:
        if error.code == "usage":
            error.hint = f"`{name} help` lists what you can type"
        reply = {"text": wording.error(error), "is_error": True}
    reply["text"] = wording.bounded(reply["text"])
    return reply


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise CowfsError("usage", f"cannot read the command: {str(error).lower()}; {_QUOTING}") from None


def _run(call: Call, words: list[str], session: str, name: str, default: str) -> Reply:
    verb = _VERBS[words.pop(0).lower()] if words and words[0].lower() in _VERBS else default
    if verb not in ("list", "undo", "preview", "redo") or "--help" in words:
        lines = [f"{name} {form:<20}{meaning}" for form, meaning in _USAGE]
        lines.append("After a conflict, add --merge, --skip-conflicts or --force.")
        lines.append("For a turn that is still running, add --even-if-busy.")
        return {"text": "\n".join(lines), "is_error": False}
    if verb == "list":
        return _list(call, words, session, name)
    method = "redo" if verb == "redo" else "undo"
    if verb == "preview" and words and words[0].lower() in ("undo", "redo"):
        method = words.pop(0).lower()
    params = {"dry_run": verb == "preview", "fold": True, "limit": wording.PAGE, **_selection(words)}
    if method == "redo" and params.keys() & {"refs", "paths", "steps", "count"}:
        raise CowfsError("usage", "redo reverses the last undo as a whole, so it takes no turn or file")
    if method == "redo":
        params["keep_brought_back"] = True
    if "refs" not in params:
        params["session"] = session
    if "paths" in params:
        params["paths"] = [_without_mention_sign(call, path) for path in params["paths"]]
    report: api.Report = call(method, params)
    if report["outcome"] == "nothing":
        for path in params.get("paths", []):
            _require_changed(call, path)
    text = wording.report(report)
    if patch := report.get("patch"):
        text += f"\n{mask_patch(patch)}"
    if report["outcome"] == "conflict" and report.get("ways_out") == []:
        text += f"\n`{name} undo N` takes back turn N, whether that is one of these or an earlier one."
    elif report["outcome"] == "conflict":
        *ways, last = (_WAYS_OUT[way] for way in report.get("ways_out", _WAYS_OUT))
        text += f"\nAdd {''.join(f'{way}, ' for way in ways)}{'or ' * bool(ways)}{last}."
    elif report["outcome"] == "nothing" and "refs" not in params:
        text += f"\nThat is for this conversation; `{name} list all` shows the turns of others."
    elif report["ref"] and method == "undo" and any(report["counts"].values()):
        # `redo` looks only at this conversation, and would find some earlier undo.
        reverse = "redo" if report["session"] == session else f"undo {report['ref']}"
        text += f"\n`{name} {reverse}` reverses this."
    return {"text": text, "is_error": wording.is_incomplete(report), "report": report}


def _without_mention_sign(call: Call, path: str) -> str:
    """Harnesses complete a file's name as `@name`. A path such as `@types/a.ts` may really begin so."""
    is_mention = (
        path.startswith("@") and len(path) > 1 and not call("log", {"n": 1, "paths": [path]})["turns"]
    )
    return path[1:] if is_mention else path


def _require_changed(call: Call, path: str) -> None:
    """A mistyped path must not pass for one that needs no undo."""
    if call("log", {"n": 1, "paths": [path]})["turns"]:
        return
    recent = {
        change["path"]
        for turn in call("log", {"n": 5})["turns"]
        for change in call("show", {"ref": turn["id"], "fold": True, "limit": _PATHS_COMPARED})["changes"]
    }
    alike = sorted(each for each in recent if each.endswith(f"/{path}"))
    alike += difflib.get_close_matches(path, recent, n=1)
    hint = f"did you mean {wording.quoted(alike[0])}?" if alike else "name it from the top of the workspace"
    raise CowfsError("no_such_path", f"no turn has changed {wording.quoted(path)}", hint)


def _list(call: Call, words: list[str], session: str, name: str) -> Reply:
    if [word.lower() for word in words] not in ([], ["all"]):
        raise CowfsError("usage", f"{wording.quoted(' '.join(words))} is not a command")
    history: api.Log = call("log", {"n": 10, "steps": True, **({} if words else {"session": session})})
    if history["turns"]:
        text = wording.log(history, session) + ("\n`cowfs log` has older turns." if history["more"] else "")
    elif words:
        text = "No turns are recorded."
    else:
        text = f"This conversation has no turns yet; `{name} list all` shows those of others."
    return {"text": text, "is_error": False, "log": history}


def _selection(words: list[str]) -> dict[str, Any]:
    """The parameters of `undo` that the words stand for."""
    params: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        keyword = word.lower()
        if keyword in _FLAGS:
            params[keyword[2:].replace("-", "_")] = True
        elif keyword == "--all":
            params["limit"] = _MOST_LISTED
        elif keyword in ("file", "--expect", *_COUNTS):
            value = next(rest, "")
            if not value:
                raise CowfsError("usage", f"`{keyword}` needs a value after it")
            if keyword == "file":
                params.setdefault("paths", []).append(value)
            elif keyword == "--expect":
                params["expect"] = value
            elif re.fullmatch("[1-9][0-9]{0,8}", value):
                params[_COUNTS[keyword]] = int(value)
            else:
                raise CowfsError("usage", f"`{keyword}` needs a count, not {wording.quoted(value)}")
        elif _REF.fullmatch(keyword):
            params.setdefault("refs", []).append(keyword)
        elif keyword not in ("last", "turn"):
            advice = _QUOTING if "paths" in params else "a path follows `file`"
            raise CowfsError("usage", f"{wording.quoted(word)} is no turn or option; {advice}")
    if len(params.keys() & {"refs", "steps", "count"}) > 1:
        raise CowfsError("usage", "name turns and steps, or a count of them, but not both")
    return {**params, "max_bytes": _MAX_PATCH} if "patch" in params else params
