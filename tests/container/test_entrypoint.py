"""The entrypoint as PID 1 of new namespaces, with no container engine."""

import os
import pty
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
from workspaces import COWFS, eventually, kill, kill_for_good, manifest

NAMESPACES = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.fixture
def project(ws):
    ws.sh("mkdir src; echo one > src/a; echo two > b; chown -R 1234:4321 . $OUT")
    return ws


def command(project, script, *flags, before=()):
    return [*NAMESPACES, *before, COWFS, "-C", project.path, "entrypoint", *flags, "--", "bash", "-c", script]


def run(*arguments, **options):
    return subprocess.run(command(*arguments, **options), capture_output=True, text=True, timeout=60)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def test_the_command_is_one_turn_of_the_workspaces_owner_and_gives_its_status(project):
    before = manifest(project.path)
    done = run(project, "rm -r src; id -u > /dev/stdout; id -G; echo new > c; exit 7", "--label", "wreck")
    assert (done.returncode, done.stdout.split()) == (7, ["1234", "4321"]), done.stderr
    assert (project / "c").stat().st_uid == 1234
    [turn] = project.json("log")["turns"]
    assert (turn["label"], turn["marked"], turn["ended"] is not None) == ("wreck", True, True)
    project.cowfs("undo")
    assert manifest(project.path) == before


def test_variables_can_replace_flags_and_flags_win(project, monkeypatch):
    store = project.root / "elsewhere"
    for name, value in {"USER": "nobody", "LABEL": "ignored", "SESSION": "fleet", "STORE": store}.items():
        monkeypatch.setenv(f"COWFS_{name}", str(value))
    project.path.chmod(0o777)
    assert run(project, "id -un; touch c", "--label=given").stdout == "nobody\n"
    [turn] = project.json("log")["turns"]
    assert (turn["label"], turn["session"], project.json("status")["store"]) == ("given", "fleet", str(store))


@pytest.mark.parametrize("user", ["1234:4321", "0:0"])
def test_the_command_has_no_capabilities_and_no_way_past_the_mount(project, user):
    second = project.root / "second"
    second.mkdir()
    project.path.chmod(0o777)
    script = f"""
        grep -E '^(Cap|NoNewPrivs)' /proc/self/status
        for place in "$COWFS_HOME" /proc/1/root /proc/1/cwd /proc/2/root /proc/self/fd/9; do
            ls "$place/" >/dev/null && echo "reached $place"
        done
        umount -l "$PWD" && echo unmounted
        touch {second}/by-the-other-path
    """
    bind = ["sh", "-c", f'mount --bind {project.path} {second} && exec "$@" 9<{project.path}', "sh"]
    done = run(project, script, "--user", user, before=bind)
    sets = [f"Cap{name}:\t{0:016}" for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")]
    assert done.stdout.splitlines() == [*sets, "NoNewPrivs:\t1"], done.stderr
    assert ("runs as root" in done.stderr) == (user == "0:0")
    assert [change["path"] for change in project.json("show")["changes"]] == ["by-the-other-path"]


def test_orphans_are_reaped_claimed_and_ended(project):
    script = """
        (sh -c 'echo $$ > pid; sleep 0.1; touch by-orphan' &)
        (sh -c 'trap "touch last-words; exit" TERM; touch waiting; sleep 100 & wait' &)
        until [ -e by-orphan -a -e waiting ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.05; done
    """
    assert run(project, script).returncode == 0
    assert {"by-orphan", "last-words"} <= {change["path"] for change in project.json("show")["changes"]}
    assert len(project.json("log")["turns"]) == 1


def test_signals_are_passed_on(project):
    script = "trap 'touch got-usr1' USR1; touch ready; while :; do sleep 0.05; done"
    with subprocess.Popen(command(project, script)) as container:
        eventually((project / "ready").exists, 30)
        [first] = children(container.pid)
        os.kill(first, signal.SIGUSR1)
        eventually((project / "got-usr1").exists)
        os.kill(first, signal.SIGTERM)
        assert container.wait(30) == 128 + signal.SIGTERM


def test_the_command_keeps_running_under_the_next_daemon(project):
    before = manifest(project.path)
    script = f"exec 3>log; rm -r src; touch {project.out}/ready; read _; echo still open >&3"
    with subprocess.Popen(command(project, script), stdin=subprocess.PIPE) as container:
        eventually((project.out / "ready").exists, 30)
        daemon, _ = children(*children(container.pid))
        kill(daemon)
        container.communicate(b"\n", timeout=60)
    assert container.returncode == 0
    assert (project / "log").read_text() == "still open\n"
    assert len(project.json("log")["turns"]) == 1
    project.cowfs("undo")
    assert manifest(project.path) == before


@pytest.mark.parametrize("end", [kill_for_good, lambda daemon: os.kill(daemon, signal.SIGTERM)])
def test_the_command_does_not_outlive_the_daemon(project, end):
    before = manifest(project.path)
    script = (
        f"trap 'echo late > {project / 'b'}' TERM; rm -r src; touch {project.out}/ready; sleep 100 & wait"
    )
    with subprocess.Popen(command(project, script), stderr=subprocess.PIPE, text=True) as container:
        eventually((project.out / "ready").exists, 30)
        daemon, _ = children(*children(container.pid))
        end(daemon)
        assert "so the command was stopped" in container.communicate(timeout=30)[1]
    assert container.returncode == 125
    project.cowfs("undo")
    assert manifest(project.path) == before


def test_the_terminal_is_the_commands(project):
    script = """
        trap 'echo interrupted; touch still-mounted; exit 9' INT
        echo ready > /dev/stderr; read -r line; echo "got $line"; read -r line
    """
    ours, theirs = pty.openpty()
    arguments = command(project, script, before=["setsid", "--ctty"])
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs) as container:
        screen = b""
        for expected, typed in [(b"ready", b"\x1aword\n"), (b"got word", b"\x03"), (b"interrupted", b"")]:
            while expected not in screen:
                assert select.select([ours], [], [], 30)[0], screen
                screen += os.read(ours, 4096)
            os.write(ours, typed)
        assert container.wait(30) == 9
    assert (project / "still-mounted").exists()
    assert os.fstat(theirs).st_uid == 0
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("./b", 126)])
def test_a_command_that_cannot_run_exits_as_env_does(project, program, status):
    done = subprocess.run([*command(project, "")[:-3], program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, f"cannot run '{program}'" in done.stderr) == (status, True)


@pytest.mark.parametrize(
    ("before", "flags", "status", "words"),
    [
        (["setpriv", "--bounding-set=-sys_admin,-setuid"], [], 125, "--cap-add SYS_ADMIN --cap-add SETUID"),
        (["sh", "-c", 'mount -t tmpfs none /dev && exec "$@"', "sh"], [], 125, "--device /dev/fuse"),
        ([], ["--user", "4294967295"], 2, "no user '4294967295'"),
        ([], ["--user", "1000:nope"], 2, "no group 'nope'"),
        ([], ["--keep-turns", "many"], 125, "--keep-turns"),
        ([], ["--workspace", "/"], 125, "the whole container"),
    ],
)
def test_the_command_never_runs_unprotected(project, before, flags, status, words):
    done = run(project, "echo ran", *flags, before=before)
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr


def test_settings_that_the_guest_could_rewrite_are_refused(project):
    project.sh("mkdir -p ~/.config/cowfs; touch ~/.config/cowfs/config.toml; chown 1234 ~")
    done = run(project, "echo ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert re.search(r"user 1234 owns \S+/home,", done.stderr)


def test_modules_planted_in_the_workspace_are_not_imported(project):
    project.sh(
        "mkdir cowfs; for name in json trio cowfs/__init__; do echo 'raise SystemExit(3)' > $name.py; done"
    )
    done = subprocess.run(command(project, "true"), cwd=project.path, timeout=60)
    assert done.returncode == 0


@pytest.mark.parametrize(
    "marking",
    [
        "cowfs begin --session other --pid 1; cowfs end --session other",
        'client \'call("end", {"ref": 1})\'',
        'client \'call("run", {"pid": 1, "session": "other"})\'',
    ],
)
def test_user_0_stays_a_guest_whatever_it_marks(project, marking):
    script = f"""
        client() {{ python -c "import cowfs; cowfs.Client().$1"; }}
        {{ {marking}; }} >&2
        cowfs gc --json
    """
    assert '"forbidden"' in run(project, script, "--user=0:0").stdout


def test_the_command_cannot_pass_its_writes_off_as_a_persons(project):
    before = manifest(project.path)
    run(project, "cowfs end; rm -r src", "--user=0:0")
    assert [turn["marked"] for turn in project.json("log")["turns"]] == [True]
    project.cowfs("undo")
    assert manifest(project.path) == before


@pytest.mark.parametrize("user", ["1234:4321", "0:0"])
def test_protection_and_further_roots_hold_though_the_command_ends_its_turn(project, user):
    project.sh("chmod 777 . $OUT; chmod 666 b")
    end = '{"jsonrpc": "2.0", "id": 1, "method": "end", "params": {"ref": "1"}}'
    script = f"""
        set -e; ! echo x >b || exit 1; echo n >{project.out}/n; ! mv b c || exit 1
        socket=$(echo /run/cowfs-*/socket)
        /usr/bin/python3 -c 'import socket, sys
s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1])
s.send(sys.argv[2].encode() + b"\\n"); print(s.recv(999))' "$socket" '{end}'
        ! echo x >b
    """
    own_run = ["sh", "-c", 'mount -t tmpfs run /run && exec "$@"', "sh"]
    done = run(project, script, "--user", user, "--protect", "/b", "--also", project.out, before=own_run)
    assert (done.returncode, '"result"' in done.stdout) == (0, True), done
    assert (project / "b").read_text() == "two\n"
    project.cowfs("undo", 1)
    assert os.listdir(project.out) == []
