"""`install` and the shell's start-up file, and what `doctor` says of installed harnesses."""

import json
import shutil
import subprocess
import sys

import pytest
from workspaces import COWFS

from cowfs.agents.install import health
from cowfs.cli import main


@pytest.fixture
def home(root, monkeypatch):
    for name in (
        "CLAUDE_CONFIG_DIR",
        "CODEX_HOME",
        "GEMINI_CLI_HOME",
        "COPILOT_HOME",
        "QWEN_HOME",
        "ZDOTDIR",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "argv", [COWFS])
    monkeypatch.setenv("SHELL", "/bin/bash")
    (root / "home").mkdir(exist_ok=True)
    return root / "home"


@pytest.mark.parametrize(
    "before", [b"alias l=ls\n", b"alias l=ls", b"a=1\r\nb=2\r\n", b"# caf\xe9\n", b"\xef\xbb\xbf# mine\n"]
)
def test_the_line_comes_once_and_goes_with_the_last_harness(home, before):
    start_up = home / ".bashrc"
    start_up.write_bytes(before)
    assert main(["install", "codex"]) == 0
    assert start_up.read_bytes() == before
    assert main(["install", "codex", "--yes"]) == main(["install", "qwen", "--yes"]) == 0
    assert start_up.read_bytes().startswith(before)
    assert start_up.read_bytes().count(b"shell-init bash") == 1
    assert main(["uninstall", "codex"]) == 0
    assert b"shell-init" in start_up.read_bytes()
    assert main(["uninstall"]) == 0
    assert start_up.read_bytes() == before


def test_a_line_of_the_users_own_is_neither_doubled_nor_removed(home):
    own = 'eval "$(cowfs shell-init bash)"\n'
    (home / ".bashrc").write_text(own)
    for words in (["install", "codex", "--yes"], ["uninstall", "codex"]):
        assert main(words) == 0
        assert (home / ".bashrc").read_text() == own


@pytest.mark.parametrize(
    ("shell", "name"), [("bash", ".bashrc"), ("zsh", ".zshrc"), ("fish", ".config/fish/config.fish")]
)
def test_the_line_works_where_cowfs_is_not_on_path(home, monkeypatch, shell, name):
    monkeypatch.setenv("SHELL", f"/usr/bin/{shell}")
    assert main(["install", "codex", "--yes"]) == 0
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    script = f"source {home / name}; type codex; cowfs --version"
    done = subprocess.run([shell, "-c", script], cwd="/", capture_output=True, text=True, check=True)
    assert "function" in done.stdout and done.stdout.splitlines()[-1].startswith("cowfs ")


def test_with_no_argument_it_installs_what_is_on_path(home, monkeypatch, capfd):
    (home / "chmod").symlink_to(shutil.which("chmod"))  # The fixture `root` needs it to clean up.
    monkeypatch.setenv("PATH", str(home))
    assert main(["install"]) == 1
    for program in ("qwen", "cursor-agent"):
        (home / program).touch(0o755)
    assert main(["install", "--json"]) == 0
    assert [each["harness"] for each in json.loads(capfd.readouterr().out)["harnesses"]] == ["cursor", "qwen"]


def test_doctor_follows_the_hooks_from_unheard_to_heard_to_gone(home):
    def found():
        return {each.name: each for each in health.check("/")}

    main(["install", "codex"])
    assert "never been heard" in found()["codex"].detail
    assert found()["shell"].fix
    main(["install", "codex", "--yes"])
    event = b'{"hook_event_name": "SessionStart"}'
    subprocess.run([COWFS, "hook", "--harness", "codex"], input=event, cwd="/", check=True)
    assert [each.fix for each in found().values()] == ["", ""]
    hooks = home / ".codex/hooks.json"
    hooks.write_text(hooks.read_text().replace(" --harness codex", ""))
    assert "out of date" in found()["codex"].detail
    hooks.unlink()
    assert "is missing" in found()["codex"].detail
    assert found()["codex"].fix == "cowfs install codex"
