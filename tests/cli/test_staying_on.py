"""`enable`, `shell-init`, `workspaces`, `forget` and `status`, where there is no systemd."""

import json
import os
import shutil
import subprocess

import pytest
from workspaces import COWFS

from cowfs import Client
from cowfs.daemon import enabled
from cowfs.locate import find_mount

AWKWARD = "it's a $dir\\ [50%]\t*"


@pytest.fixture(autouse=True)
def no_systemd(root, monkeypatch):
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)


@pytest.fixture
def other(ws):
    path = ws.root / AWKWARD
    (path / "sub").mkdir(parents=True)
    yield path
    if find_mount(str(path)):
        ws.cowfs("unmount", "--force", path)


def states(ws):
    return {each["path"]: each["state"] for each in ws.json("workspaces")["workspaces"]}


def test_enable_covers_the_repository_and_keeps_its_settings_until_disable(ws, monkeypatch):
    ws.sh("git init -q; mkdir sub")
    monkeypatch.setenv("COWFS_KEEP_AGE", "2 weeks")
    said = ws.cowfs("-C", "sub", "enable", "--exclude", "*.log", "--keep-turns", "off").stdout
    assert f"Enabled {ws.path}." in said and "shell-init" in said
    monkeypatch.delenv("COWFS_KEEP_AGE")
    assert "`cowfs -C" in ws.cowfs("unmount").stdout
    ws.cowfs("status", "--check", status=1)
    ws.mount()
    lines = ws.cowfs("status").stdout
    assert 'exclude = ["*.log"]' in lines and "keep_age = 1209600" in lines and "when_full" not in lines
    assert "when_full" in ws.cowfs("status", "--settings").stdout
    assert ws.json("status", "--check")["enabled"]
    assert "overlaps" in ws.cowfs("enable", "sub", status=1).stderr
    assert "only a part" in ws.cowfs("disable", "sub", status=1).stderr
    assert ws.json("-C sub disable") == {"workspace": str(ws.path), "was_enabled": True, "mounted": False}
    assert ws.mount().client.status()["settings"]["exclude"] == []
    assert ws.json("disable") == {"workspace": str(ws.path), "was_enabled": False, "mounted": True}


def test_an_enable_that_fails_leaves_nothing_enabled(ws):
    ws.cowfs("enable", "--keep-turns", "many", status=1)
    ws.cowfs("enable", "--store", ws / "store", status=1)
    assert "agent could rewrite" in ws.cowfs("enable", ws.root, status=1).stderr
    assert states(ws) == {}


def test_disable_says_that_a_busy_workspace_stays_mounted(ws):
    ws.cowfs("enable")
    assert "stays mounted" in ws.sh("cowfs disable; true")
    assert [each["enabled"] for each in ws.json("workspaces")["workspaces"]] == [False]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_mounts_on_entering_and_starts_nothing_otherwise(ws, other, shell):
    enabled.add(str(other), {"exclude": ["x"]})
    (ws.out / "link").symlink_to(other / "sub")
    (ws.out / "cowfs").write_text(f'#!/bin/sh\necho "$1" >>"{ws.out}/calls"\nexec {COWFS} "$@"\n')
    (ws.out / "cowfs").chmod(0o755)
    load, prompt = {
        "bash": ('set -u; eval "$(cowfs shell-init bash)"', 'eval "$PROMPT_COMMAND"'),
        "zsh": ('eval "$(cowfs shell-init zsh)"', "for hook in $precmd_functions; do $hook; done"),
        "fish": ("cowfs shell-init fish | source", "emit fish_prompt"),
    }[shell]
    script = f"""{load}; {prompt}
        cd {ws.out}/link && touch entered; {prompt}; cd /; {prompt}
        cd {ws.path}; {prompt}; {COWFS} mount >/dev/null; {prompt}; touch moved; cd - >/dev/null; pwd"""
    environment = {**os.environ, "PATH": f"{ws.out}:{os.environ['PATH']}"}
    done = subprocess.run(
        [shell, *["--no-config"] * (shell == "fish"), "-c", script],
        cwd=ws.out,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "/\n", done.stderr
    assert done.stderr.startswith("Mounted") and done.stderr.count("\n") == 1, done.stderr
    assert (ws.out / "calls").read_text().split() == ["shell-init", "mount"]
    with Client(other) as client:
        assert client.status()["settings"]["exclude"] == ["x"]
        assert [change["path"] for change in client.show(1)["changes"]] == ["sub/entered"]
    assert [change["path"] for change in ws.client.show(1)["changes"]] == ["moved"]


def test_bash_keeps_the_status_and_the_prompt_command_that_it_had(ws):
    load = 'eval "$(cowfs shell-init bash)"'
    script = f"""set +e; PROMPT_COMMAND='echo $?'; {load}; {load}; (exit 7); eval "$PROMPT_COMMAND"
        cd nowhere 2>/dev/null; echo $?"""
    assert ws.sh(script).split() == ["7", "1"]


def test_every_workspace_is_listed_collected_and_unmounted(ws, other):
    gone = ws.out / "gone"
    gone.mkdir()
    ws.cowfs("-C", gone, "run", "touch", "f")
    shutil.rmtree(gone)
    ws.mount().cowfs("mount", other)
    assert states(ws) == {str(gone): "missing", str(other): "mounted", str(ws.path): "mounted"}
    with open(ws / "busy", "w"):
        results = ws.json("unmount", "--all", status=4)["workspaces"]
        assert [each.get("error", {}).get("code") for each in results] == [None, "busy"]
        ws.cowfs("unmount", "--all", status=3)
    collected = ws.json("gc", "--all")["workspaces"]
    assert {each["path"]: each["evicted_turns"] for each in collected} == {str(other): 0, str(ws.path): 0}
    assert "is mounted" in ws.cowfs("forget", ".", status=3).stderr
    ws.cowfs("unmount", "--all")
    ws.cowfs("forget", gone)
    assert states(ws) == {str(other): "unmounted", str(ws.path): "unmounted"}


def test_forget_erases_one_history_and_nothing_else(ws):
    store = ws.out / "store"
    ws.sh("mkdir sub; echo secret >f")
    ws.cowfs("--store", store, "run", "rm", "f")
    (store / "notes.txt").write_text("mine")
    assert f"part of {ws.path}" in ws.cowfs("forget", "sub", status=1).stderr
    moved = ws.path.rename(ws.root / "moved")
    ws.path.mkdir()
    assert ws.json("forget", moved)["left"] == [f"{store}/notes.txt"]
    assert os.listdir(store) == ["notes.txt"] and os.listdir(moved) == ["sub"]
    assert states(ws) == {}
    assert (
        json.loads(ws.cowfs("-C", moved, "log", "--json", status=1).stdout)["error"]["code"] == "no_workspace"
    )


def test_a_store_with_no_note_of_its_workspace_is_listed_too(ws):
    ws.cowfs("run", "touch", "f")
    os.unlink(f"{ws.client.status()['store']}/workspace")
    assert states(ws) == {str(ws.path): "unmounted"}
