import os

import pytest

from cowfs.daemon import opening
from cowfs.settings import Settings


@pytest.fixture
def directory(root):
    path = root / "workspace"
    path.mkdir()
    return path


@pytest.fixture
def recorder(root, directory):
    """The recorder of a workspace at `directory`, with no mount and no daemon."""
    fd = opening.open_directory(str(directory))
    before = set(os.listdir("/proc/self/fd"))
    workspace = opening.open_workspace(str(directory), fd, str(root / "store"), Settings(), lambda: None)
    yield workspace.recorder
    opening.close_workspace(workspace)
    # A watcher lasts as long as its daemon, so it never closes its inotify instance. A user has only 128.
    for number in set(os.listdir("/proc/self/fd")) - before:
        if os.path.realpath(f"/proc/self/fd/{number}").endswith("anon_inode:inotify"):
            os.close(int(number))
