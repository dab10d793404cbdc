"""The table of all commands: the heading of each in `cowfs --help`, and the function that implements it.

To add a command, write it with `@command` in a module of `commands/`, and list it here as "module.function".
The module is imported only when the command is looked up.
"""

import importlib
from collections.abc import Iterator, Mapping

from cowfs.cli.decorator import CliCommand

GROUPS = {
    "Take back": {
        "undo": "undo.undo",
        "restore": "undo.restore",
        "redo": "undo.redo",
        "quarantine list": "quarantine.list_entries",
        "quarantine cat": "quarantine.cat",
        "quarantine restore": "quarantine.restore",
        "quarantine purge": "quarantine.purge",
    },
    "Record": {
        "run": "run.run",
        "mount": "mount.mount",
        "unmount": "mount.unmount",
        "restart": "mount.restart",
        "begin": "turns.begin",
        "step": "turns.step",
        "end": "turns.end",
        "checkpoint": "log.checkpoint",
    },
    "Stay on": {
        "enable": "enable.enable",
        "disable": "enable.disable",
        "shell-init": "enable.shell_init",
        "workspaces": "workspaces.workspaces",
        "forget": "workspaces.forget",
    },
    "Look": {
        "log": "log.log",
        "show": "log.show",
        "diff": "diff.diff",
        "cat": "log.cat",
        "blame": "blame.blame",
        "status": "status.status",
        "events": "log.events",
    },
    "Use the past": {
        "checkout": "past.checkout",
        "exec": "past.execute",
        "bisect": "past.bisect",
        "commit": "past.commit",
    },
    "Fork": {
        "fork": "forks.fork",
        "forks": "forks.forks",
        "adopt": "adopt.adopt",
        "discard": "forks.discard",
    },
    "Connect": {
        "install": "connect.install",
        "uninstall": "connect.uninstall",
        "hook": "connect.hook",
        "mcp": "connect.mcp",
        "ui": "connect.ui",
        "entrypoint": "entrypoint.entrypoint",
    },
    "Maintain": {
        "check": "gc.check",
        "gc": "gc.gc",
        "erase": "erase.erase",
        "export": "export.export",
        "import": "export.import_",
        "doctor": "doctor.doctor",
        "demo": "demo.demo",
        "env": "env.env",
        "completion": "completion.completion",
    },
}
_PLACES = {name: place for group in GROUPS.values() for name, place in group.items()}


class _Commands(Mapping[str, CliCommand]):
    def __getitem__(self, name: str) -> CliCommand:
        module, function = _PLACES[name].split(".")
        command: CliCommand = getattr(importlib.import_module(f"cowfs.cli.commands.{module}"), function)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_PLACES)

    def __len__(self) -> int:
        return len(_PLACES)


COMMANDS = _Commands()
