import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.disks import Disks
from workspaces import Workspace, environment


@pytest.fixture
def root(monkeypatch):
    """A scratch directory that is also HOME and the store's home. It is short, as socket paths must be."""
    path = Path(tempfile.mkdtemp(prefix="cowfs-")).resolve()
    path.chmod(0o755)
    for name in [name for name in os.environ if name.startswith("COWFS_")]:
        monkeypatch.delenv(name)
    for name, value in environment(path).items():
        monkeypatch.setenv(name, value)
    yield path
    subprocess.run(["chmod", "-R", "u+rwX", path], check=False)
    shutil.rmtree(path)


def _workspace(root, accelerated):
    workspace = Workspace(root, accelerated)
    yield workspace
    workspace.close()
    for log in root.glob("state/stores/*/daemon.log"):
        assert "Traceback" not in log.read_text(errors="replace"), log.read_text(errors="replace")


@pytest.fixture
def ws(root):
    """A workspace that is not yet mounted: fill it, then call `mount()`."""
    yield from _workspace(root, accelerated=True)


@pytest.fixture(params=["accelerated", "pyfuse3"])
def both(root, request):
    """Like `ws`, once with the accelerator and once on plain pyfuse3."""
    yield from _workspace(root, accelerated=request.param == "accelerated")


@pytest.fixture
def disks(root):
    """Ask for it before a workspace, so that it is taken away after that."""
    made = Disks(root)
    yield made
    for point in reversed(made.points):
        subprocess.run(["umount", "--lazy", point], check=True)
