import shutil
import subprocess
from pathlib import Path

import pytest

from cowfs import __version__

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_fresh_checkout_sets_itself_up_once_and_again_when_its_project_file_changes(tmp_path):
    copy = tmp_path / "a checkout"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__"))
    (tmp_path / "cowfs").symlink_to(copy / "scripts/cowfs")

    def set_up_messages(count):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen(["./cowfs", "--version"], cwd=tmp_path, **pipes) for _ in range(count)]
        outputs, messages = zip(*(process.communicate() for process in processes), strict=True)
        assert outputs == (f"cowfs {__version__}\n",) * count, messages
        return "".join(messages)

    assert set_up_messages(2).count("installing cowfs") == 1
    (copy / "pyproject.toml").touch()
    assert set_up_messages(1) == ""
    with open(copy / "pyproject.toml", "a") as project:
        project.write("# changed\n")
    assert "installing cowfs" in set_up_messages(1)
