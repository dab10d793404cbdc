"""What `run`, `mount`, `status` and `doctor` say and do about what lies around and underneath a mount."""

import json
import os
import subprocess
import sys

import pytest
from agents.harnesses import _installed

from cowfs import toolchains

HOLDER = """
import fcntl, os, socket, struct, sys
top, tag = sys.argv[1:]
files = [os.open(f"{top}/{name}{tag}", os.O_RDWR | os.O_CREAT) for name in ("db", "ofd", "flock")]
fcntl.lockf(files[0], fcntl.LOCK_SH)
fcntl.fcntl(files[1], fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
fcntl.flock(files[2], fcntl.LOCK_EX)
sockets = [socket.socket(socket.AF_UNIX) for _ in range(2)]
sockets[0].bind(f"{top}/absolute{tag}")
sockets[1].bind(f"relative{tag}")
print(flush=True)
sys.stdin.read()
"""


def holding(ws, tag):
    command = [sys.executable, "-c", HOLDER, ws.path, tag]
    process = subprocess.Popen(command, cwd=ws.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_locks_sockets_and_processes_underneath_are_named_and_those_inside_are_not(ws):
    with holding(ws, "") as holder:
        said = ws.cowfs("run", "echo", "ran")
        assert said.stdout == "ran\n"
        for words in (
            "a lock on db ",
            "a flock on flock ",
            "socket relative ",
            "1 process is bypassing",
        ):
            assert words in said.stderr
        assert f"process {holder.pid} " in ws.cowfs("mount").stdout
        with holding(ws, "-inside"):
            found = ws.client.status()["obstacles"]
        assert {each["pid"] for each in found} == {holder.pid}
        assert {each["path"]: each["kind"] for each in found} == {
            "db": "record_lock",
            "ofd": "record_lock",
            "flock": "flock",
            "absolute": "socket",
            "relative": "socket",
        }
        assert json.loads(ws.cowfs("run", "--json", "true").stderr)["obstacles"] == found
        assert ws.cowfs("status").stdout.splitlines()[1].startswith("warning: ")
    assert ws.client.status()["obstacles"] == []


def test_run_does_not_warn_of_the_shell_that_waits_for_it(ws):
    assert ws.sh("cowfs run true 2>&1; true") == ""


def test_run_in_a_part_of_a_repository_keeps_git_working_and_says_what_is_left_out(ws):
    ws.sh("git init -q; mkdir sub; touch sub/f")
    done = ws.cowfs("-C", "sub", "run", "git", "status", "-suall")
    assert done.stdout == "?? f\n"
    assert done.stderr.count("\n") == 1 and f"`cowfs enable {ws.path}`" in done.stderr
    assert f"{ws.path}/sub, inside this workspace, has a history" in ws.cowfs("run", "true").stderr
    assert f"{ws.path}, around this workspace" in ws.cowfs("mount", "sub").stdout
    assert ws.sh('eval "$(cowfs env)"; git status -suall', cwd=ws / "sub") == "?? f"
    ws.cowfs("unmount", "sub")


@pytest.fixture
def store(ws, monkeypatch):
    for name in [
        name for name in os.environ if name.lower().endswith(("store_dir", "pnpm_home", "data_home"))
    ]:
        monkeypatch.delenv(name)
    (ws.root / "home/.local/share/pnpm").mkdir(parents=True)
    (ws.out / "a store/v3").mkdir(parents=True)
    return ws.out / "a store"


def pnpm_store(ws):
    return toolchains.variables(str(ws.path), str(ws.path)).get("npm_config_store_dir")


@pytest.mark.parametrize("record", ["storeDir: {}/v3\r\n", '{{\n  "storeDir": "{}/v3",\n}}'])
@pytest.mark.parametrize("package", [".", "apps/web"])
def test_pnpm_is_given_the_store_that_the_project_was_installed_from(ws, store, record, package):
    (ws / package / "node_modules").mkdir(parents=True)
    (ws / package / "node_modules/.modules.yaml").write_text(record.format(store))
    assert pnpm_store(ws) == str(store)


def test_pnpm_settings_of_the_user_hold_and_other_projects_are_left_alone(ws, store, monkeypatch):
    assert pnpm_store(ws) == f"{ws.root}/home/.local/share/pnpm/store"
    (ws / "package-lock.json").touch()
    assert pnpm_store(ws) is None
    (ws / "pnpm-lock.yaml").touch()
    (ws / ".npmrc").write_text("store-dir = ~/mine\n")
    assert pnpm_store(ws) == f"{ws.root}/home/mine"
    (ws / ".npmrc").write_text("\ufeffstore-dir=/mine\r\n")
    assert pnpm_store(ws) is None
    (ws / ".npmrc").unlink()
    monkeypatch.setenv("NPM_CONFIG_STORE_DIR", "/mine")
    assert pnpm_store(ws) is None


def test_uv_copies_quietly_in_a_python_project_unless_it_was_told_otherwise(ws, monkeypatch):
    def link_mode():
        return toolchains.variables(str(ws.path), str(ws.path)).get("UV_LINK_MODE")

    monkeypatch.delenv("UV_LINK_MODE", raising=False)
    assert link_mode() is None
    (ws / "pyproject.toml").touch()
    assert link_mode() == "copy"
    (ws / "pyproject.toml").write_text('[tool.uv]\nlink-mode = "symlink"\n')
    assert link_mode() is None


def test_run_passes_the_variables_on_and_doctor_gives_the_lasting_remedy(ws, store):
    ws.sh(f"mkdir node_modules; echo 'storeDir: {store}/v3' >node_modules/.modules.yaml")
    assert ws.cowfs("run", "printenv", "npm_config_store_dir").stdout == f"{store}\n"
    assert f"pnpm config set --global store-dir '{store}'" in ws.cowfs("doctor").stdout


def test_a_hook_hands_the_variables_to_claude_code_and_tells_other_models(ws, store, monkeypatch):
    ws.mount().sh(f"mkdir node_modules; echo 'storeDir: {store}/v3' >node_modules/.modules.yaml")
    event = json.dumps({"hook_event_name": "SessionStart", "session_id": "s", "cwd": str(ws.path)})
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    monkeypatch.delenv("CLAUDE_ENV_FILE", raising=False)
    told = json.loads(ws.cowfs("hook", input=event).stdout)["hookSpecificOutput"]["additionalContext"]
    assert ws.sh(told.split("`")[1] + " printenv npm_config_store_dir") == str(store)
    monkeypatch.setenv("CLAUDE_ENV_FILE", str(ws.out / "env"))
    assert ws.cowfs("hook", input=event).stdout == ""
    assert ws.sh('. "$CLAUDE_ENV_FILE"; printenv npm_config_store_dir') == str(store)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_pnpm_adds_to_a_project_that_it_installed_before_the_mount(ws, monkeypatch):
    monkeypatch.setenv("PATH", f"{_installed('pnpm', 'pnpm', '9.15.9')}/.bin:{os.environ['PATH']}")
    monkeypatch.setenv("npm_config_update_notifier", "false")
    ws.sh("""cd "$OUT"; mkdir package; for name in a b c; do
        echo '{"name": "'$name'", "version": "1.0.0"}' >package/package.json
        tar czf $name.tgz package; done""")
    ws.sh('echo {} >package.json; pnpm add "$OUT/a.tgz"')
    before = ws.mount().tree()
    ws.cowfs("run", "pnpm", "add", ws.out / "b.tgz")
    assert (ws / "node_modules/b/package.json").exists() and not (ws / ".pnpm-store").exists()
    ws.cowfs("undo")
    assert ws.tree().keys() == before.keys()
    assert "ERR_PNPM_UNEXPECTED_STORE" in ws.sh('pnpm add "$OUT/c.tgz" || true')
    (remedy,) = [each["fix"] for each in ws.json("doctor")["checks"] if each["name"] == "pnpm"]
    ws.sh(f'{remedy}; pnpm add "$OUT/c.tgz"')
