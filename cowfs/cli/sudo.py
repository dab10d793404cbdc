"""Root's part of `sudo cowfs enable`. Whatever touches the user's own files runs as the user."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from cowfs.client import Client
from cowfs.daemon import launch
from cowfs.daemon.system import broker_client, installation, locations, unit
from cowfs.daemon.system.locations import SystemWorkspace
from cowfs.errors import CowfsError
from cowfs.forks.records import Forks
from cowfs.linux import processes
from cowfs.linux.open_files import holders
from cowfs.linux.served_user import User
from cowfs.locate import find_mount
from cowfs.store import registry

_USERS_PLACES = ("COWFS_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME")
_PROTECTED_HARDLINKS = Path("/proc/sys/fs/protected_hardlinks")


def asking_user() -> User | None:
    """The user who ran sudo, if this process is root by way of it."""
    uid = os.environ.get("SUDO_UID", "")
    return User.with_uid(int(uid)) if os.geteuid() == 0 and uid.isdecimal() and int(uid) else None


def become(user: User) -> None:
    user.become()
    os.environ["XDG_RUNTIME_DIR"] = f"/run/user/{user.uid}"  # sudo drops it, and `systemctl --user` needs it.


def as_user(user: User, work: Callable[[], object]) -> Any:
    """Runs `work` in a child process that has permanently become `user`. The result must be JSON data."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            become(user)
            try:
                outcome = {"result": work()}
            except CowfsError as error:
                outcome = {"error": error.as_json()}
            except OSError as error:
                outcome = {"error": {"code": "unavailable", "message": str(error)}}
            os.write(writing, json.dumps(outcome).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    if not said:
        raise CowfsError(
            "unavailable", f"a step failed as {user.name}", "`cowfs doctor` checks the installation"
        )
    if "error" in (answer := json.loads(said)):
        raise CowfsError(**answer["error"])
    return answer["result"]


def set_up(user: User, workspace: str, note_as_enabled: Callable[[], None]) -> list[str]:
    """Makes root serve the workspace, and returns any warnings once its broker answers.

    `note_as_enabled` is called as the user.
    """
    os.chdir("/")
    os.umask(0o022)
    variables = {name: os.environ[name] for name in _USERS_PLACES if name in os.environ}
    system = SystemWorkspace(workspace, user.uid, variables)
    is_new = _check(system, user)
    if is_new:
        as_user(user, lambda: _require_no_forks(workspace))
    system.folder.mkdir(0o755, parents=True, exist_ok=True)
    system.state_home.mkdir(0o700, exist_ok=True)
    warnings: list[str] = []
    try:
        installation.install(system.installation)
        if is_new:
            as_user(user, lambda: _stop_own_daemon(workspace))
        earlier = _take_history(system, user, warnings) if is_new else None
        as_user(user, note_as_enabled)
        system.save()
    except BaseException:
        if is_new:
            shutil.rmtree(system.folder)
        raise
    if earlier:
        # Remove the user's copy of the history, or `cowfs erase` would later miss the contents in it.
        as_user(user, lambda: registry.erase(earlier))
    _start_broker(system)
    return warnings


def _check(system: SystemWorkspace, user: User) -> bool:
    """Refuses a workspace that root cannot serve safely. Returns True if root does not serve it yet."""
    workspace = system.workspace
    if as_user(user, lambda: os.stat(workspace).st_uid) != user.uid:
        raise CowfsError(
            "forbidden",
            f"{workspace} does not belong to {user.name}, who would get to read and change all that is in it",
            "name a project of your own; `sudo env -u SUDO_UID cowfs enable` makes it root's alone",
        )
    if _PROTECTED_HARDLINKS.read_text().strip() == "0":
        raise CowfsError(
            "forbidden",
            "any user can hard-link any file here, and could then read it through a root daemon",
            "`sudo sysctl fs.protected_hardlinks=1` ends that; put it in /etc/sysctl.d too",
        )
    for other in locations.of_this_user():
        overlaps = Path(workspace).is_relative_to(other.workspace) or Path(other.workspace).is_relative_to(
            workspace
        )
        if overlaps and other[:2] != system[:2]:
            message = f"root serves {other.workspace} already, for user {other.uid}"
            raise CowfsError("already_mounted", message, "run `cowfs disable` there first")
    return not (system.folder / "record").exists()


def _own_store(workspace: str) -> str | None:
    with contextlib.closing(Client(workspace)) as client:
        try:
            status = client.status()
        except CowfsError as error:
            if error.code in ("no_workspace", "wrong_workspace"):
                return None
            raise
    return status["store"] if status["workspace"] == workspace else None


def _require_no_forks(workspace: str) -> None:
    """The history moves to root as an archive, which holds no forks, and the user's store is then deleted."""
    if (store := _own_store(workspace)) and (names := Forks(store).names()):
        raise CowfsError(
            "busy",
            f"{workspace} has forks, which a root daemon cannot keep: {', '.join(names)}",
            "`cowfs adopt` those that you need and `cowfs discard` them all; then run this again",
        )


def _stop_own_daemon(workspace: str) -> None:
    """Unmounts the user's own mount, unless a program other than the shell that ran sudo is using it."""
    if (mount := find_mount(workspace)) and mount.workspace == workspace:
        waiting = {process.pid for process in processes.lineage(os.getpid())}
        if holders.any_uses(workspace, mount.device, waiting):
            raise CowfsError(
                "busy",
                f"{workspace} is in use, and its daemon must stop before root's can start",
                "stop what runs there, or `cowfs unmount --force`; then run this again",
            )
        launch.unmount(workspace, force=True)


def _take_history(system: SystemWorkspace, user: User, warnings: list[str]) -> str | None:
    """Copies the user's history into root's store. Root never opens a store that the user could have altered,
    so the history is exported as the user and then checked by `import`.

    Returns the path of the user's store if everything in it was copied, and otherwise None.
    """
    with tempfile.TemporaryFile(dir=system.state_home) as archive:
        if not (exported := as_user(user, lambda: _export(system.workspace, archive))):
            return None
        archive.seek(0)
        # With --force, since the user may not have been able to read every file.
        command = system.command("cowfs", "-C", system.workspace, "import", "--json", "--force", "-")
        done = subprocess.run(command, stdin=archive, capture_output=True, env=system.environment())
    if done.returncode:
        cause = json.loads(done.stdout or "{}").get("error", {}).get("message") or f"status {done.returncode}"
        raise CowfsError(
            "unavailable",
            f"root cannot take over the history of {system.workspace}, which is unmounted now: {cause}",
            "`cowfs mount` goes on as before; after `cowfs forget`, this starts with a new history",
        )
    store: str = exported["store"]
    if exported["whole"] and not json.loads(done.stdout)["detached_roots"]:
        return store
    warnings.append(
        f"root cannot restore further roots or damaged turns, so the earlier history stays in {store}"
    )
    return None


def _export(workspace: str, archive: IO[bytes]) -> dict[str, object] | None:
    if not (store := _own_store(workspace)):
        return None
    command = [sys.executable, "-P", "-m", "cowfs", "-C", workspace, "export", "-"]
    done = subprocess.run(command, stdout=archive, stderr=subprocess.PIPE, text=True)
    if done.returncode not in (0, 4):
        message = f"the history of {workspace} cannot be exported for root: {done.stderr.strip()}"
        raise CowfsError("unavailable", message, "`cowfs mount` goes on as before")
    _require_no_forks(workspace)  # One may have been made since the first check.
    return {"store": store, "whole": done.returncode == 0}


def _start_broker(system: SystemWorkspace) -> None:
    if unit.install(system) and not broker_client.is_answering(system):
        unit.systemctl("start", unit.unit_name(system.workspace))
    if not broker_client.is_answering(system):
        nothing = subprocess.DEVNULL
        command = unit.broker_command(system)
        subprocess.run(command, stdin=nothing, stdout=nothing, stderr=nothing, env={}, start_new_session=True)
