"""The systemd system unit that starts a workspace's broker at boot."""

import os
import subprocess
from pathlib import Path

from cowfs.daemon.enabled import name_of
from cowfs.daemon.system.locations import SystemWorkspace

_FOLDER = Path("/etc/systemd/system")
_PLAIN = bytes(range(32, 127)).translate(None, b'"\\')
# A container that started before the mount would write underneath it. The daemon's pid changes when it is
# replaced, so the unit lives while any of its processes does. Sandboxing options would give it a mount
# namespace of its own, where nobody else sees the mount.
_UNIT = """\
# Written by `sudo cowfs enable`; `cowfs disable` removes it.
[Unit]
Description=cowfs over {name}
After=remote-fs.target nss-user-lookup.target
Before=docker.service podman-restart.service systemd-user-sessions.service

[Service]
Type=forking
GuessMainPID=no
OOMPolicy=continue
ExecStart={command}

[Install]
WantedBy=multi-user.target
"""


def unit_name(workspace: str) -> str:
    return f"cowfs-{name_of(workspace)}.service"


def quoted(word: str) -> str:
    """Quotes a word as systemd.syntax(7) describes, and escapes `%` so that it is not a specifier."""
    text = "".join(chr(byte) if byte in _PLAIN else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f'"{text.replace("%", "%%")}"'


def systemctl(*arguments: str) -> bool:
    try:
        done = subprocess.run(["systemctl", *arguments], capture_output=True, cwd="/", timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0


def broker_command(system: SystemWorkspace) -> list[str]:
    return system.command("cowfs.daemon.system.broker", str(system.folder))


def install(system: SystemWorkspace) -> bool:
    """Returns False where systemd does not run."""
    if not systemctl("show-environment"):
        return False
    command = " ".join(map(quoted, broker_command(system)))
    _FOLDER.mkdir(parents=True, exist_ok=True)
    text = _UNIT.format(name=name_of(system.workspace).rpartition("-")[0], command=command)
    (_FOLDER / unit_name(system.workspace)).write_text(text)
    return systemctl("enable", unit_name(system.workspace))


def is_installed(workspace: str) -> bool:
    return (_FOLDER / unit_name(workspace)).exists()


def remove(workspace: str) -> None:
    if is_installed(workspace):
        systemctl("disable", "--no-reload", unit_name(workspace))
        (_FOLDER / unit_name(workspace)).unlink()
        systemctl("daemon-reload")
