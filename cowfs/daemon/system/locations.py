"""Where root keeps what belongs to a workspace that was enabled with sudo. Its user can write none of it."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from cowfs.daemon.enabled import name_of
from cowfs.linux import served_user

HOME = Path("/var/lib/cowfs-system")
SOCKETS = Path("/run/cowfs-system")
_ROOTS_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class SystemWorkspace(NamedTuple):
    """Root's record of a workspace that it serves for the user `uid`."""

    workspace: str
    uid: int
    # Where the user's own cowfs keeps its files. They are given only to processes that run as the user.
    users_variables: dict[str, str]

    @property
    def folder(self) -> Path:
        return HOME / name_of(self.workspace)

    @property
    def state_home(self) -> Path:
        return self.folder / "state"

    @property
    def installation(self) -> Path:
        return self.folder / "installation"

    @property
    def broker_socket(self) -> str:
        return f"{SOCKETS}/{name_of(self.workspace)}.broker"

    def command(self, module: str, *arguments: str) -> list[str]:
        return [f"{self.installation}/bin/python", "-I", "-m", module, *arguments]

    def environment(self) -> dict[str, str]:
        """All the variables of a root process that serves this workspace."""
        return {
            "PATH": _ROOTS_PATH,
            "HOME": served_user.User.with_uid(
                self.uid
            ).home,  # for `~` in patterns, and git's global ignore file
            "PYTHONNOUSERSITE": "1",
            "COWFS_HOME": str(self.state_home),
            served_user.UID_VARIABLE: str(self.uid),
            served_user.SOCKET_VARIABLE: f"{SOCKETS}/{name_of(self.workspace)}.sock",
        }

    def save(self) -> None:
        with open(self.folder / "record.new", "w") as file:
            json.dump(self._asdict(), file)
            file.flush()
            os.fsync(file.fileno())
        os.rename(self.folder / "record.new", self.folder / "record")


def load(folder: str | Path) -> SystemWorkspace:
    return SystemWorkspace(**json.loads(Path(folder, "record").read_bytes()))


def of_this_user() -> list[SystemWorkspace]:
    """The system workspaces whose brokers this process may call: all of them, for root.

    A process that a broker started gets none, because it must do the work itself.
    """
    if served_user.user():
        return []
    found = [load(record.parent) for record in HOME.glob("*/record")]
    return [each for each in found if os.geteuid() in (0, each.uid)]


def holding(directory: str) -> SystemWorkspace | None:
    """The system workspace that contains `directory`, which must be a real path."""
    return next((each for each in of_this_user() if Path(directory).is_relative_to(each.workspace)), None)
