"""A harness typed at a shell that has loaded `shell-init`, `enable` typed at a prompt, and `demo`."""

import os
import subprocess

import pytest
from cli.terminals import Terminal
from workspaces import eventually

from cowfs.agents import installed
from cowfs.locate import find_mount

LOAD = {
    "bash": 'eval "$(cowfs shell-init bash)"',
    "zsh": 'eval "$(cowfs shell-init zsh)"',
    "fish": "cowfs shell-init fish | source",
}


@pytest.fixture(autouse=True)
def codex(ws, monkeypatch):
    """Stands in for a harness: it runs its last argument as a script, and calls no hooks."""
    (ws.out / "codex").write_text('#!/bin/sh\nfor last; do :; done\nexec sh -ec "$last"\n')
    (ws.out / "codex").chmod(0o755)
    monkeypatch.setenv("PATH", f"{ws.out}:{os.environ['PATH']}")
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    installed.add("codex", None)


def start(script, cwd, shell="bash"):
    line = [shell, *["--no-config"] * (shell == "fish"), "-c", f"{LOAD[shell]}\n{script}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(line, cwd=cwd, text=True, **pipes)


def typed(script, cwd):
    return start(script, cwd).communicate(timeout=60)[0]


def test_the_whole_repository_is_recorded_and_the_time_between_runs_is_ordinary(ws):
    ws.sh("git init -q; mkdir src; seq 20 >f")
    said = typed("codex 'sed -i 1s/.*/agent/ ../f; exit 7'; echo status $?", ws / "src")
    assert "status 7" in said and "did not call cowfs's hooks" in said
    assert installed.time_of("codex", "silent")
    ws.sh("sed -i 20s/.*/mine/ f")
    typed("codex 'touch g'", ws.path)
    assert ws.client.log()["unmounted"] == []
    ws.cowfs("undo", "1", "--merge")
    assert ws.sh("sed -n '1p;$p' f").split() == ["1", "mine"]


def test_a_linked_worktrees_commit_is_taken_back(ws):
    tree = ws.out / "tree"
    ws.sh(f"git init -q; echo 0 >f; git add f; git commit -qm start; git worktree add -q {tree}")
    typed("codex 'echo 1 >f; git commit -qam agent'", tree)
    ws.cowfs("-C", tree, "undo")
    assert ws.sh(f"cd {tree}; git log --format=%s; cat f").split() == ["start", "0"]


def test_home_help_and_a_bypass_mount_nothing_and_a_plain_directory_is_named(ws):
    home = ws.root / "home"
    (home / "notes").mkdir(parents=True)
    ws.sh(f"git init -q {home}")
    probe = "'stat -f -c %T .'"
    said = typed(f"codex {probe}; cd notes; codex --help {probe}; command codex {probe}", home)
    assert "NOT recorded" in said and "fuse" not in said and said.count("\n") == 4
    first, *_, last = typed(f"codex {probe}", home / "notes").splitlines()
    assert first == f"cowfs: this is no repository, so {home}/notes is recorded"
    assert last.startswith("fuse")


@pytest.mark.parametrize("start_with", ["enable", "enable; cowfs unmount --force", "mount"])
def test_a_harness_that_is_typed_in_a_fork_works_in_the_fork(ws, start_with):
    ws.sh(f"git init -q; cowfs {start_with}")
    ws.cowfs("fork", "a")
    script = f"{LOAD['bash']}\ncodex 'touch made; exit 7'"
    ran = ws.cowfs("run", "--fork", "a", "--", "bash", "-c", script, status=7)
    assert ran.stderr == f"cowfs: this is a fork of {ws.path}, so no turns are recorded\n"
    assert "made" in ws.cowfs("show", "--fork", "a").stdout
    assert ws.sh("ls") == ""


@pytest.mark.parametrize("shell", LOAD)
def test_the_mount_goes_with_the_last_of_two_agents(ws, shell):
    ws.sh("git init -q")
    prompt = "cowfs_enter; echo prompt; head -n1 >/dev/null"
    first = start(f"codex 'echo ready; read _'; {prompt}", ws.path, shell)
    assert first.stdout.readline() == "ready\n"
    second = start(f"codex 'echo ready; read _'; pwd; {prompt}", ws.path, shell)
    assert "ready\n" in iter(second.stdout.readline, "")
    print(file=first.stdin, flush=True)
    assert first.stdout.readline() == "prompt\n"
    assert find_mount(str(ws.path))
    print(file=second.stdin, flush=True)
    assert second.stdout.readline() == f"{ws.path}\n"
    assert not find_mount(str(ws.path))
    for each in (first, second):
        each.communicate("\n")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_next_command_after_enable_is_recorded(ws, is_loaded):
    ws.sh("echo mine >f")
    with Terminal("bash", "--norc", cwd=ws.path) as terminal:
        terminal.type(f"{LOAD['bash']}\n" * is_loaded + "cowfs enable\n")
        said = terminal.expect("for a shell to mount it")
        assert "underneath" not in said
        terminal.type("rm f; echo level $SHLVL$((6 * 7))\n")
        assert ("a new shell" in terminal.expect(r"level \d+42")) != is_loaded
    eventually(lambda: ws.client.log()["turns"])
    assert [change["path"] for change in ws.client.show(1)["changes"]] == ["f"]


def test_the_demo_restores_its_project_and_leaves_nothing(ws, monkeypatch):
    scratch = ws.out / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    said = ws.cowfs("demo").stdout
    assert "deleted   data/orders.csv" in said and "files are back" in said
    assert os.listdir(scratch) == []
    assert ws.json("workspaces")["workspaces"] == []


def test_codex_runs_without_its_service_only_where_there_are_further_roots(ws, monkeypatch):
    monkeypatch.delenv("CODEX_HOME", raising=False)
    (ws.root / "home/.codex/packages/app-server-daemon").mkdir(parents=True)
    (ws.out / "codex").write_text('#!/bin/sh\necho "$@"\n')
    (ws.out / "more").mkdir()
    assert ws.cowfs("run", "--harness", "codex", "resume").stdout == "resume\n"
    monkeypatch.setenv("COWFS_ALSO", str(ws.out / "more"))
    assert ws.cowfs("run", "--harness", "codex", "resume").stdout == "--no-daemon resume\n"


def test_install_asks_on_a_terminal_before_it_adds_the_line(ws):
    with Terminal("cowfs", "install", "codex", SHELL="/bin/bash") as terminal:
        terminal.expect(r"\[Y/n\]")
        assert not (ws.root / "home/.bashrc").exists()
        terminal.type("\n")
        assert "Open a new terminal" in terminal.rest()
    assert "shell-init bash" in (ws.root / "home/.bashrc").read_text()


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_an_alias_that_gives_the_harnesss_path_is_recorded(ws, shell):
    ws.sh("git init -q")
    script = f"alias codex='{ws.out}/codex --flag'\n{LOAD[shell]}\n{LOAD[shell]}\neval \"codex 'touch made'\""
    subprocess.run(
        [shell, *["-O", "expand_aliases"] * (shell == "bash"), "-c", script], cwd=ws.path, check=True
    )
    assert [(turn["label"], turn["counts"]["added"]) for turn in ws.client.log()["turns"]] == [
        (f"{ws.out}/codex --flag 'touch made'", 1)
    ]


def test_undo_takes_the_harnesss_turn_though_a_subdirectory_has_an_older_history(ws):
    ws.sh("git init -q; mkdir sub; cd sub; cowfs run -- touch feature; echo mine >notes")
    typed("codex 'rm notes'", ws / "sub")
    ws.sh("cd sub; cowfs undo")
    assert ws.sh("ls sub").split() == ["feature", "notes"]
    ws.sh("cd sub; cowfs -C . undo")
    assert ws.sh("ls sub") == "notes"


def waiting_agent(cwd, script="true"):
    """Starts a harness that runs `script` once it is sent a line."""
    agent = start(f"cowfs run --harness -- sh -ec 'echo ready; read _; {script}'", cwd)
    while (line := agent.stdout.readline()) != "ready\n":
        assert line
    return agent


def finish(agent):
    said = agent.communicate("\n", timeout=60)[0]
    assert agent.returncode == 0, said


@pytest.fixture
def worktree(ws):
    ws.sh(f"git init -q; git commit -q --allow-empty -m start; git worktree add -q {ws.out}/tree")
    return ws.out / "tree"


def test_a_commit_that_the_main_checkout_recorded_is_named_by_the_worktrees_undo(ws, worktree):
    typed("codex 'touch feature'", worktree)
    main = waiting_agent(ws.path)
    typed("codex 'touch bad; git add bad; git commit -qm bad'", worktree)
    assert "git directory" in ws.cowfs("-C", worktree, "undo", status=4).stdout
    finish(main)
    ws.cowfs("-C", worktree, "undo", "1")


def test_the_main_checkout_stays_mounted_for_an_agent_in_its_worktree(ws, worktree):
    ws.sh("git branch precious")
    main = waiting_agent(ws.path)
    linked = waiting_agent(worktree, "git branch -D precious")
    finish(main)
    finish(linked)
    eventually(lambda: not find_mount(str(ws.path)), 30)
    ws.cowfs("undo", str(ws.client.log()["turns"][0]["id"]))
    assert "precious" in ws.sh("git branch")


def test_agents_that_cover_the_home_directory_can_overlap_and_nest(ws, monkeypatch):
    home = ws.root / "home"
    monkeypatch.setenv("COWFS_ALSO", str(home))
    monkeypatch.setenv("COWFS_HOME", str(home / "cowfs"))
    ws.sh("for each in one two three; do git init -q $each; done", cwd=home)
    nested = "cd ../three; cowfs run --harness -- touch nested"
    first, second = waiting_agent(home / "one"), waiting_agent(home / "two", f"touch ../one/made; {nested}")
    finish(first)
    finish(second)
    eventually(lambda: not find_mount(str(home / "one")), 30)
    assert (home / "one/made").exists() and (home / "three/nested").exists()
    ws.cowfs("-C", home / "two", "undo", "1")
    assert not (home / "three/nested").exists()


def test_a_harness_that_cannot_be_recorded_is_told_how_to_go_on(ws):
    ws.sh("git init -q; git init -q inner")
    inner = waiting_agent(ws / "inner")
    said = typed("codex 'touch made'", ws.path)
    finish(inner)
    assert f"`cowfs unmount {ws.path}/inner`" in said and "`command codex`" in said
    assert not (ws / "made").exists()
