"""`status`: what is wrong, then the rest."""

import json
import os

from cowfs import api
from cowfs.cli import listing, surroundings
from cowfs.cli.declaring import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import Option
from cowfs.cli.phrases import counted, moment, shell_word, size, titled
from cowfs.client import Client
from cowfs.daemon import enabled
from cowfs.settings import Settings

_CHECK_SECONDS = 20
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
    Option("--check", "", "exit with 1 unless the workspace is mounted and recording"),
    Option("--settings", "", "list every setting, not only those that differ from the defaults"),
    Option("--secrets", "", "show labels with their credentials unmasked"),
)
def status(call: Invocation, check: bool, settings: bool, secrets: bool) -> int:
    client = call.client()
    if check:
        client = Client(client.directory, store=call.store, timeout=_CHECK_SECONDS)
    found = surroundings.without(client.call("status", {"secrets": secrets or None}), [os.getpid()])
    is_recording = found.get("recording", found["mounted"])
    is_enabled = found["workspace"] in enabled.workspaces()
    if call.json:
        call.print_json({**found, "enabled": is_enabled})
        return int(check and not is_recording)
    out = call.out
    is_failing = found["mounted"] and not is_recording
    state = ("mounted, but NOT recording", "red") if is_failing else _STATES[found["state"]]
    out.line((found["workspace"], "bold"), " is ", state)
    surroundings.print_warnings(call, out, found)
    if not found["mounted"]:
        lasting = "" if is_enabled else f"; `cowfs enable {shell_word(found['workspace'])}` keeps it on"
        call.hint(f"`cowfs mount {shell_word(found['workspace'])}` mounts it{lasting}", out)
    if not check:
        rows = _rows(found, is_enabled) + _setting_rows(found, every_one=settings)
        listing.print_table(out, [[[(f"  {name}", "dim")], [value]] for name, value in rows])
    return int(check and not is_recording)


def _rows(found: api.Status, is_enabled: bool) -> list[tuple[str, str]]:
    quota = f" of {size(found['max_store_size'])}" if found["max_store_size"] else ""
    rows = [("history", f"{counted(found['turns'], 'turn')}, {size(found['store_size'])}{quota}")]
    for turn in found["open_turns"]:
        author = f"session {turn['session']}" if turn["marked"] else "unmarked"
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
