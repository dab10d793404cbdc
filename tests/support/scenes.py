"""What the behaviour tests share: reading reports, and scratch workspaces outside a test's own fixture."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from workspaces import Workspace, environment

from cowfs import CowfsError

REPOSITORY = "git init -q -b main .; git add -A; git commit -qm start"


@contextlib.contextmanager
def scratch_workspace(accelerated):
    root = Path(tempfile.mkdtemp(prefix="cowfs-")).resolve()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("COWFS_")]:
            patch.delenv(name)
        for name, value in environment(root).items():
            patch.setenv(name, value)
        workspace = Workspace(root, accelerated)
        try:
            yield workspace
        finally:
            workspace.close()
            logs = "".join(log.read_text(errors="replace") for log in root.glob("state/stores/*/daemon.log"))
            subprocess.run(["chmod", "-R", "u+rwX", root], check=False)
            shutil.rmtree(root)
            assert "Traceback" not in logs, logs


def configure(ws, text):
    path = ws.root / "home/.config/cowfs/config.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def kinds(result):
    return {change["path"]: change["kind"] for change in result["changes"]}


def paths(problems):
    return sorted(problem["path"] for problem in problems)


def done(report):
    assert (report["outcome"], report["conflicts"], report["failures"]) == ("done", [], []), report
    return report


def texts(ws):
    """Every file outside `.git`, with its text."""
    files = [path for path in ws.path.rglob("*") if path.is_file() and ".git" not in path.parts]
    return {str(path.relative_to(ws.path)): path.read_text().strip() for path in files}


def entry(ws, path):
    """The id of the one quarantine entry for `path`."""
    (found,) = [each["id"] for each in ws.client.quarantine()["entries"] if each["path"] == path]
    return found


def stored_bytes(ws):
    return b"".join(path.read_bytes() for path in (ws.root / "state").rglob("*") if path.is_file())


def stored_size(ws):
    return int(ws.sh(f"du -s -B1 --exclude=reserve {ws.root}/state", cwd="/").split()[0])


@contextlib.contextmanager
def refused(code):
    with pytest.raises(CowfsError) as caught:
        yield caught
    assert caught.value.code == code, caught.value.message


@contextlib.contextmanager
def running(ws, script, *flags):
    """A `cowfs run` that does `script` up to its word `pause`, and the rest when the block ends."""
    pause = "pause() { echo paused; read -r _ || :; }; "
    command = ["cowfs", "-C", ws.path, "run", *flags, "--", "bash", "-ec", pause + script]
    with subprocess.Popen(command, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"paused\n"
        try:
            yield process
        finally:
            process.communicate(timeout=60)
    assert process.returncode == 0
