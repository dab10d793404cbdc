"""The systemd user unit that mounts an enabled workspace at login."""

import os
import sys
from pathlib import Path

from cowfs import settings
from cowfs.daemon import enabled
from cowfs.daemon.system.unit import quoted, systemctl
from cowfs.daemon.system.unit import unit_name as unit_name

# The daemon's pid changes when it is replaced, so the unit lives while any of its processes does, and an
# out-of-memory kill does not stop it. SIGTERM unmounts. An ExecStop would also run where the start found the
# workspace mounted already, and take that mount away. Sandboxing options would break fusermount3.
_UNIT = """\
# Written by `cowfs enable`; `cowfs disable` removes it.
[Unit]
Description=cowfs over {name}

[Service]
Type=forking
GuessMainPID=no
OOMPolicy=continue
Environment={environment}
ExecStart={command}

[Install]
WantedBy=default.target
"""


def _config_home() -> Path:
    return Path(settings.config_path()).parents[1]


def _files(workspace: str) -> tuple[Path, Path]:
    """Returns the paths of the unit file and of the link that `systemctl enable` makes to it."""
    folder = _config_home() / "systemd/user"
    return folder / unit_name(workspace), folder / "default.target.wants" / unit_name(workspace)


def _unit(workspace: str) -> str:
    variables = {
        "COWFS_HOME": settings.state_home(),
        "XDG_CONFIG_HOME": str(_config_home()),
        "PATH": os.environ.get("PATH", os.defpath),  # for fusermount3, git and `on_restore` commands
    }
    arguments = [word.replace("$", "$$") for word in ("-P", "-m", "cowfs", "mount", workspace)]
    return _UNIT.format(
        name=enabled.name_of(workspace).rpartition("-")[0],
        environment=" ".join(quoted(f"{name}={value}") for name, value in variables.items()),
        command=" ".join(map(quoted, [sys.executable, *arguments])),
    )


def _systemctl(*arguments: str) -> bool:
    return systemctl("--user", *arguments)


def has_a_user_manager() -> bool:
    return _systemctl("show-environment")


def install(workspace: str) -> bool:
    """Writes and enables the unit.

    Returns False if systemd refuses, as it may where it uses another XDG_CONFIG_HOME than this process.
    """
    unit, _ = _files(workspace)
    unit.parent.mkdir(parents=True, exist_ok=True)
    unit.write_text(_unit(workspace))
    return _systemctl("enable", str(unit))


def start(workspace: str) -> bool:
    return _systemctl("start", unit_name(workspace))


def remove(workspace: str) -> None:
    """Deletes the unit. If it is running, it keeps running until the workspace is unmounted."""
    unit, link = _files(workspace)
    if unit.exists():
        _systemctl("disable", "--no-reload", unit.name)
        link.unlink(missing_ok=True)
        unit.unlink(missing_ok=True)
        _systemctl("reset-failed", unit.name)
        _systemctl("daemon-reload")
