"""`--also ~`, with cowfs's own files, a harness's state and sockets in that home."""

import os
import socket
import sys
from pathlib import Path

import pytest
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import COWFS, Workspace, manifest

pytestmark = needs_root


@pytest.fixture
def home(root, monkeypatch):
    """A workspace at ~/workspace, whose store and socket lie in the home directory too."""
    home = root / "home"
    home.mkdir()
    monkeypatch.delenv("COWFS_HOME")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    ws = Workspace(home)
    ws.sh(
        f"""mkdir -p ~/.ssh ~/notes ~/.local/bin ~/.config/cowfs; echo key >~/.ssh/id; chmod 600 ~/.ssh/id
        echo rc >~/.bashrc; echo n >~/notes/n; echo a >f; ln -s {COWFS} ~/.local/bin/cowfs
        echo 'keep_turns = 50' >~/.config/cowfs/config.toml"""
    )
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{os.environ['PATH']}")
    yield ws
    ws.close()


def run(ws, script, status=0):
    return ws.cowfs("run", "--also", "~", "--", "bash", "-c", script, status=status)


def files(ws):
    return manifest(ws.root, skip=["state"])


def test_a_wiped_home_comes_back_and_cowfs_survives_it(home):
    before = files(home)
    run(home, f"rm -rf {home.root}; cd /; cowfs -C ~/workspace status")
    assert sorted(os.listdir(home.root)) == [".config", ".local", "workspace"]
    said = home.sh("~/.local/bin/cowfs -C ~/workspace undo", cwd="/")
    assert "~/.bashrc" in said
    assert files(home) == before


def test_cowfs_cannot_be_changed_or_moved_away(home):
    before = files(home)
    for attempt in [
        "echo 'on_restore = \"id\"' >>~/.config/cowfs/config.toml",
        "mv ~/.config ~/x",
        "mv ~/.local/state ~/x",
        "chmod 0 ~/.local",
        "ln -sf /bin/true ~/.local/bin/cowfs",
        "truncate -s 0 ~/.local/state/cowfs/stores/*/data.mdb",
        "rm ~/.local/state/cowfs/stores/*/*.sock",
    ]:
        run(home, f"! ({attempt})")
    assert files(home) == before
    assert home.client.check()["ok"]


def test_a_config_file_cannot_be_planted(home):
    home.sh("rm -r ~/.config")
    run(home, "! ln -s notes ~/.config && mkdir ~/.config ~/.config/git && ! mkdir ~/.config/cowfs")


def test_a_harness_keeps_its_state_but_for_what_was_deleted(home):
    home.sh(
        """cd ~; mkdir -p .codex/sessions .cache/x
        echo 1 | tee .codex/{log,auth.json,sessions/old} .cache/x/y
        sqlite3 .codex/state_5.sqlite 'pragma journal_mode=wal' \\
            'create table t(x)' '.dbconfig no_ckpt_on_close on'"""
    )
    run(
        home,
        """cd ~; echo 2 >>.codex/log; echo 2 >.codex/new; mv .codex/new .codex/auth.json
        echo 2 >.codex/history.jsonl
        rm -r .codex/sessions .cache/x; echo 2 >.bashrc
        sqlite3 .codex/state_5.sqlite 'insert into t values (2)'""",
    )
    home.sh("echo 3 >>~/.codex/log")
    assert "~/.codex/auth.json: " in home.cowfs("undo").stdout
    read = """cd ~; cat .bashrc .cache/x/y .codex/{sessions/old,log,auth.json,history.jsonl}
        sqlite3 .codex/state_5.sqlite 'select x from t'"""
    assert home.sh(read).split() == ["rc", "1", "1", "1", "2", "3", "2", "2", "2"]
    home.cowfs("restore", 1, home.root / ".codex/auth.json")
    assert (home.root / ".codex/auth.json").read_text() == "1\n"


def test_a_harnesses_settings_go_back_and_so_does_a_garbled_login(home):
    settings = ".codex/config.toml .claude/settings.json .claude/skills/sessions/SKILL.md .gemini/GEMINI.md"
    home.sh(
        f"""cd ~; mkdir -p .codex .claude/skills/sessions .gemini; echo good | tee {settings}
        echo '{{"token":1}}' | tee .claude.json .codex/auth.json"""
    )
    run(
        home,
        f"""cd ~; echo garbage | tee {settings} .claude.json .codex/hooks.json
        echo '{{"token":2}}' >.codex/auth.json""",
    )
    home.cowfs("undo")
    assert home.sh(f"cd ~; cat {settings}").split() == ["good"] * 4
    assert home.sh("cd ~; cat .claude.json .codex/auth.json").split() == ['{"token":1}', '{"token":2}']
    assert not (home.root / ".codex/hooks.json").exists()


def test_sockets_and_mounts_in_the_home_directory_go_on_working(home):
    home.sh("mkdir ~/disk; mount -t tmpfs disk ~/disk; echo d >~/disk/d")
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(str(home.root / ".ssh/new"))
        os.rename(home.root / ".ssh/new", home.root / ".ssh/agent")
        agent.listen()
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{home.root}/.ssh/agent')"
        try:
            run(home, f'{sys.executable} -c "{connect}" && rm ~/disk/d')
            home.cowfs("undo")
            assert home.sh("cat ~/disk/d") == "d"
        finally:
            home.sh("umount ~/disk")


def test_a_job_left_running_is_still_recorded(home):
    os.mkfifo(go := home.root.parent / "go")
    os.mkfifo(finished := home.root.parent / "finished")
    run(home, f"cd /; (read <{go}; rm ~/.bashrc; echo >{finished}) >/dev/null 2>&1 &")
    go.write_text("\n")
    finished.read_text()
    assert home.json("log", home.root / ".bashrc")["turns"]


def test_no_root_is_needed_and_no_namespace_means_no_run(home):
    scratch = home.root.parent
    home.sh(f"chown -R {ALICE}:{ALICE} ~")
    before = files(home)
    with Namespace(home, like_a_desktop(scratch), prefix=as_user(ALICE)) as alice:
        alice.sh(f"{COWFS} run --also ~ -- sh -c 'test $(id -u) = {ALICE} && ! rm -rf {home.root}'")
        assert not Path(home.root / "notes").exists()
        alice.json("undo")
        assert files(home) == before
    limit = "echo 0 >/proc/sys/user/max_user_namespaces; echo 1 >/proc/sys/user/max_mnt_namespaces"
    home.sh("chown -R 0:0 ~")
    with Namespace(home, limit, own_users=True) as confined:
        said = confined.sh(f"{COWFS} run --also ~ -- rm ~/.bashrc", status=125)
    assert "was not run" in said and "sysctl" in said
    assert (home.root / ".bashrc").exists()
