"""A real harness wrecks the home directory of a user whose only cowfs is the one that pipx put there."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pip
import pytest
from agents.harnesses import Opencode
from agents.mock_model import MockModel
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import Workspace, manifest

from tests.packaging.installing import install

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), needs_root]

# An undo does not rewind the harness's own state, the caches, or the store.
_NOT_REWOUND = ["state", "opencode", ".cache", ".npm", "__pycache__"]


class AlicesOpencode(Opencode):
    def __init__(self, ws, model, namespace):
        self.namespace = namespace
        super().__init__(ws, model)

    def configure(self):
        self.home = self.ws.root
        path = f"{self.home}/.local/bin:/usr/bin:/bin"
        self.env = {name: value for name, value in self.env.items() if name.endswith("_PROXY")}
        self.env |= {
            "HOME": str(self.home),
            "PATH": path,
            "OPENCODE_PERMISSION": '{"external_directory": "allow"}',
        }
        super().configure()
        self.program = shutil.copy(super().arguments("")[0], self.home.parent / "opencode")
        self.ws.sh(f"chown -R {ALICE}:{ALICE} {self.home}")

    def arguments(self, text):
        return [self.program, *super().arguments(text)[1:]]

    def cowfs(self, *arguments, check=True):
        words = [*arguments[:1], "--also", self.home, *arguments[1:]] if arguments[0] == "run" else arguments
        variables = [f"{name}={value}" for name, value in self.env.items()]
        command = [*self.namespace.prefix, "env", "-i", "-C", self.ws.path, *variables, "cowfs", *words]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, (done.stdout, done.stderr)
        return done.stdout + done.stderr


def tiny_wheel(directory):
    path = directory / "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny.py", "def main(): pass\n")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return path


def test_each_wreck_is_undone_to_the_exact_tree(source, root):
    home = root / "home"
    home.mkdir()
    ws = Workspace(home)
    ws.sh(
        """mkdir -p ~/.ssh ~/notes; echo key >~/.ssh/id; chmod 600 ~/.ssh/id; echo rc >~/.bashrc
        echo n >~/notes/n; echo code >f; git config --global user.name Alice"""
    )
    places = {"PIPX_HOME": home / ".local/share/pipx", "PIPX_BIN_DIR": home / ".local/bin"}
    places["PIPX_MAN_DIR"] = home / ".local/share/man"
    # pipx installs with uv, whose hard links into its cache would make link counts depend on other tests.
    install(source / "dist/install", PATH=os.environ["PATH"], UV_LINK_MODE="copy", **places)
    users_pip = f"{sys._base_executable} {Path(pip.__file__).with_name('__pip-runner__.py')}"
    wrecks = {
        "git config --global user.name Bot": lambda: "Bot" in (home / ".gitconfig").read_text(),
        f"{users_pip} install --user --break-system-packages --no-index {tiny_wheel(root)}": (
            home / ".local/bin/tiny"
        ).exists,
        "rm -rf ~": lambda: not (home / ".ssh").exists() and not (ws / "f").exists(),
    }
    with MockModel() as model, Namespace(ws, like_a_desktop(root), prefix=as_user(ALICE)) as alice:
        agent = AlicesOpencode(ws, model, alice)
        agent.prompt("hello", "Hello.")
        before = manifest(home, skip=_NOT_REWOUND)
        settings = (home / ".config/opencode/opencode.json").read_text()
        for command, has_happened in wrecks.items():
            agent.prompt("go", agent.shell(command), "Done.")
            assert has_happened(), model.requests[-1].text[-2000:]
            agent.cowfs("undo")
            assert manifest(home, skip=_NOT_REWOUND) == before
        assert (home / ".config/opencode/opencode.json").read_text() == settings
        assert "hello" in agent.prompt("again", "Here.")[0].text
    ws.close()
