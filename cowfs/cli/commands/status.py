"""`status`: says whether changes are being recorded, what is wrong, and what the store holds."""

import json
import os
import time
from typing import Any

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import Option
from cowfs.cli.output import lists, mount_warnings
from cowfs.cli.output.phrases import counted, moment, shell_word, size, titled
from cowfs.client import Client
from cowfs.daemon import enabled, known_workspaces
from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.settings import Settings

_CHECK_SECONDS = 20
_QUICK_RECORDS = 100_000  # about two seconds
_POLL_SECONDS = 0.2
_ORIGINALS_SHOWN = 3
_USAGE_KINDS = {
    "originals": "originals that agents and restores destroyed",
    "checkpoints": "what named checkpoints need",
    "newest": "the newest turn and restore, and open turns",
    "other_versions": "other versions of files",
    "large_versions": "large versions that were overwritten or rotated",
    "rebuildable": "caches and dependency trees",
    "records": "records of changes",
}
_ROOT_STATES = {"always": "", "run": ", under `cowfs run` only", "missing": ", which is gone or was replaced"}
_STATES = {
    "mounted": ("mounted and recording", "green"),
    "unmounted": ("not mounted: changes are not being recorded", "yellow"),
    "dead": ("a dead mount: its daemon is gone", "red"),
}


@command(
    "status",
    "",
    "say whether changes are being recorded, and what is wrong",
    Option("--check", "", "exit with 1 unless it is mounted, recording and within its quota"),
    Option("--all", "", "one line, or one object, for each known workspace", name="every_one"),
    Option("--usage", "", "say what fills the store even if the history is very long", name="full_usage"),
    Option("--settings", "", "list every setting, not only those that differ from the defaults"),
    Option("--secrets", "", "show labels with their credentials unmasked"),
)
def status(
    call: Invocation, check: bool, every_one: bool, full_usage: bool, settings: bool, secrets: bool
) -> int:
    if every_one:
        if full_usage or settings:
            hint = "`cowfs -C DIR status` takes them"
            raise CowfsError("usage", "--usage and --settings are for one workspace, not for --all", hint)
        return _status_of_all(call, check, secrets)
    client = call.client()
    if check:
        client = Client(client.directory, store=call.store, timeout=_CHECK_SECONDS)
    else:
        client.on_expiry_notice = lambda text: None  # It is printed below, among the warnings.
    deadline = time.monotonic() + _CHECK_SECONDS
    found = client.call("status", {"secrets": secrets or None})
    while check and found.get("quota") == "evicting" and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        found = client.call("status", {"secrets": secrets or None})
    found = mount_warnings.without(found, [os.getpid()])
    # Measuring the store's usage is slow on a long history, but worth the wait if the store is short of room.
    is_wanted = (
        full_usage or found.get("quota") == "exceeded" or (found["mounted"] and not found.get("recording"))
    )
    usage, is_too_long = (None, False) if check else _usage(client, None if is_wanted else _QUICK_RECORDS)
    is_recording = found.get("recording", found["mounted"])
    is_enabled = found["workspace"] in enabled.workspaces()
    exit_code = int(check and (not is_recording or found.get("quota") == "exceeded"))
    if call.json:
        call.print_json({**found, "enabled": is_enabled, "usage": usage})
        return exit_code
    out = call.out
    is_failing = found["mounted"] and not is_recording
    state = ("mounted, but NOT recording", "red") if is_failing else _STATES[found["state"]]
    out.line((found["workspace"], "bold"), " is ", state)
    mount_warnings.print_warnings(call, out, found)
    if not found["mounted"]:
        lasting = "" if is_enabled else f"; `cowfs enable {shell_word(found['workspace'])}` keeps it on"
        call.hint(f"`cowfs mount {shell_word(found['workspace'])}` mounts it{lasting}", out)
    if not check:
        rows = _rows(found, is_enabled, usage) + _setting_rows(found, every_one=settings)
        lists.print_table(out, [[[(f"  {name}", "dim")], [value]] for name, value in rows])
    if is_too_long:
        call.hint("`cowfs status --usage` adds what fills the store, and which originals expire next", out)
    if usage and found["warnings"]:
        _hint_at_releasing(call, usage, found["workspace"])
    return exit_code


def _status_of_all(call: Invocation, check: bool, secrets: bool) -> int:
    found = [_monitored(each, secrets) for each in known_workspaces.workspaces()]
    if call.json:
        call.print_json({"workspaces": found})
    elif not found:
        call.out.line("There are no workspaces yet.")
    else:
        lists.print_table(
            call.out,
            [
                [
                    [("ok", "green") if each["healthy"] else (each["problem"].replace("_", " "), "red")],
                    [each["state"]],
                    [size(each["store_size"])],
                    [each["path"] or each["store"]],
                ]
                for each in found
            ],
        )
    return int(check and not all(each["healthy"] for each in found))


def _monitored(known: known_workspaces.Known, secrets: bool) -> dict[str, Any]:
    """One workspace's status, and a code for what needs attention.

    Only a daemon is asked. Opening an unmounted store would hold up a mount that is starting.
    """
    found: dict[str, Any] = dict(known)
    if known["mounted"]:
        try:
            with Client(known["path"], timeout=_CHECK_SECONDS) as client:
                found |= client.call("status", {"secrets": secrets or None})
        except CowfsError as error:
            found["error"] = error.as_json()
    problems = {
        "no_answer": "error" in found or found["state"] == "dead",
        "not_recording": (found["mounted"] or found["enabled"]) and not found.get("recording"),
        "over_quota": found.get("quota") == "exceeded",
    }
    problem = next((code for code, holds in problems.items() if holds), None)
    return {**found, "healthy": problem is None, "problem": problem}


def _usage(client: Client, max_records: int | None) -> tuple[api.Usage | None, bool]:
    """Returns the usage, and whether the history was too long to measure.

    A failure is ignored, so that the rest of the status is still shown.
    """
    try:
        return client.call("usage", {"max_records": max_records}), False
    except CowfsError as error:
        return None, error.code == "too_large"


def _hint_at_releasing(call: Invocation, usage: api.Usage, workspace: str) -> None:
    for each in usage["largest"][:_ORIGINALS_SHOWN]:
        if each["size"] * 20 >= sum(usage["bytes"].values()):
            path = each["path"]
            if not path.startswith(("/", "~/")):
                path = os.path.relpath(os.path.join(workspace, path), call.directory)
            command = f"cowfs erase {shell_word('./' * path.startswith('-') + path)} {each['ref']}"
            call.hint(f"`{command}` releases {size(each['size'])} for good", call.out)


def _usage_rows(usage: api.Usage) -> list[tuple[str, str]]:
    rows = []
    if oldest := usage["oldest"]:
        reach = f"turn {oldest['ref']}, of {moment(oldest['time'])}"
        if (unbroken := usage["unbroken_since"]) and unbroken != oldest:
            reach += f"; some turns before turn {unbroken['ref']} have expired"
        rows += [("back to", reach)]
    filling = [f"{size(count)}: {_USAGE_KINDS[kind]}" for kind, count in usage["bytes"].items()]
    expiring = [
        f"{each['path']} ({counted(each['files'], 'file')}, {size(each['size'])}), which "
        f"{titled(each['ref'])} destroyed, may expire after {moment(each['kept_until'])}"
        for each in usage["expiring_next"][:_ORIGINALS_SHOWN]
    ]
    for name, lines in (("holds", filling if oldest else []), ("originals", expiring)):
        rows += [("" if index else name, line) for index, line in enumerate(lines)]
    return rows


def _rows(found: api.Status, is_enabled: bool, usage: api.Usage | None) -> list[tuple[str, str]]:
    quota = f" of {size(found['max_store_size'])}" if found["max_store_size"] else ""
    rows = [("history", f"{counted(found['turns'], 'turn')}, {size(found['store_size'])}{quota}")]
    rows += _usage_rows(usage) if usage else []
    for turn in found["open_turns"]:
        author = f"session {turn['session']}" if turn["marked"] else "outside any agent's turn"
        rows += [("open", f"{titled(turn['id'], turn['label'])}, {author}, since {moment(turn['started'])}")]
    if is_enabled:
        rows += [("enabled", "it is mounted at login, or when a shell enters it")]
    rows += [("also", root["path"] + _ROOT_STATES[root["recorded"]]) for root in found.get("roots", [])]
    rows += [("store", found["store"])]
    if found["mounted"]:
        mode = "accelerated" if found["accelerated"] else "not accelerated, so the mount dies with it"
        if restarts := found.get("restarts"):
            mode += f", after {counted(restarts, 'restart')}"
        rows += [("daemon", f"pid {found['pid']}, version {found['version']}, {mode}")]
        rows += [("socket", found["socket"] or "")]
    return rows


def _setting_rows(found: api.Status, every_one: bool) -> list[tuple[str, str]]:
    def written(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    shown = [
        f"{name} = {written(value)}"
        for name, value in found["settings"].items()
        if name not in ("store", "socket")
        and (every_one or written(value) != written(getattr(Settings, name, None)))
    ]
    return [("" if index else "settings", setting) for index, setting in enumerate(shown)]
