"""Where each command is declared, under its heading in the help. A module is imported when it is needed."""

import importlib
from collections.abc import Iterator, Mapping

from cowfs.cli.declaring import Command

GROUPS = {
    "Take back": {
        "undo": "restoring.undo",
        "restore": "restoring.restore",
        "redo": "restoring.redo",
        "quarantine list": "quarantine.list_entries",
        "quarantine cat": "quarantine.cat",
        "quarantine restore": "quarantine.restore",
        "quarantine purge": "quarantine.purge",
    },
    "Record": {
        "run": "run.run",
        "mount": "mounting.mount",
        "unmount": "mounting.unmount",
        "restart": "restart.restart",
        "begin": "turns.begin",
        "step": "turns.step",
        "end": "turns.end",
        "checkpoint": "history.checkpoint",
    },
    "Stay on": {
        "enable": "enabling.enable",
        "disable": "enabling.disable",
        "shell-init": "enabling.shell_init",
        "workspaces": "workspaces.workspaces",
        "forget": "workspaces.forget",
    },
    "Look": {
        "log": "history.log",
        "show": "history.show",
        "diff": "patches.diff",
        "cat": "history.cat",
        "blame": "blame.blame",
        "status": "status.status",
        "events": "history.events",
    },
    "Use the past": {
        "checkout": "past.checkout",
        "exec": "past.execute",
        "bisect": "past.bisect",
        "commit": "past.commit",
    },
    "Connect": {
        "install": "delegated.install",
        "uninstall": "delegated.uninstall",
        "hook": "delegated.hook",
        "mcp": "delegated.mcp",
        "ui": "delegated.ui",
        "entrypoint": "entrypoint.entrypoint",
    },
    "Maintain": {
        "check": "upkeep.check",
        "gc": "upkeep.gc",
        "erase": "erase.erase",
        "export": "moving.export",
        "import": "moving.import_",
        "doctor": "doctor.doctor",
        "env": "environment.env",
        "completion": "completion.completion",
    },
}
_PLACES = {name: place for group in GROUPS.values() for name, place in group.items()}


class _Commands(Mapping[str, Command]):
    def __getitem__(self, name: str) -> Command:
        module, function = _PLACES[name].split(".")
        command: Command = getattr(importlib.import_module(f"cowfs.cli.{module}"), function)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_PLACES)

    def __len__(self) -> int:
        return len(_PLACES)


COMMANDS = _Commands()
