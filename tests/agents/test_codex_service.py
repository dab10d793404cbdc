"""Codex's terminal interface with its background service on, as it is by default."""

import subprocess

import pytest
from agents.harnesses import Codex
from agents.mock_model import MockModel
from cli.terminals import Terminal
from workspaces import COWFS, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def test_a_deletion_by_the_service_is_a_step_that_can_be_undone(ws, request):
    ws.sh("git init -q; echo mine >notes")
    with MockModel() as model:
        agent = Codex(ws, model)
        config, codex = agent.home / ".codex/config.toml", agent.modules / ".bin/codex"
        trust = f'\n[projects."{ws.path}"]\ntrust_level = "trusted"\n'
        config.write_text(config.read_text().replace("daemon_auto_start = false\n", "") + trust)

        def service(verb):
            line = [codex, "app-server", "daemon", verb]
            return subprocess.run(line, cwd="/", env=agent.env, capture_output=True, text=True, timeout=90)

        # The first start copies the whole package, which may take longer than a terminal waits.
        request.addfinalizer(lambda: service("stop"))
        assert service("start").returncode == 0
        model.script(agent.shell("rm notes"), "Finished.")
        variables = [f"{name}={value}" for name, value in {**agent.env, "TERM": "xterm"}.items()]
        sized = ["sh", "-c", 'stty rows 40 cols 120; exec "$@"', "sh"]
        line = [COWFS, "run", "--harness", "--", codex, "tidy up"]
        with Terminal("env", "-i", *variables, *sized, *line, cwd=ws.path) as terminal:
            terminal.expect("state=blocked")
            terminal.type("2")
            terminal.expect("Trust")
            terminal.type("\r")
            terminal.expect("state=done")
            [turn] = [turn for turn in ws.client.log(steps=True)["turns"] if turn["label"] == "tidy up"]
    eventually(lambda: not ws.client.status()["open_turns"])
    assert [step["label"] for step in turn["steps"] if step["counts"]["deleted"]] == ["rm notes"]
    ws.cowfs("undo")
    assert ws.sh("cat notes") == "mine"
