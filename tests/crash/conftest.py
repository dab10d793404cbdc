import subprocess

import pytest
from crash.disks import Disks


@pytest.fixture
def disks(root):
    """Ask for it before a workspace, so that it is taken away after that."""
    made = Disks(root)
    yield made
    for point in reversed(made.points):
        subprocess.run(["umount", "--lazy", point], check=True)
