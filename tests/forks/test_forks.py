"""Making forks, running commands in them, and discarding them."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.disks import fill
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import COWFS, eventually, kill, manifest

from cowfs import CowfsError


def attempt(ws, fork, script):
    """Runs a script in a fork, and returns the result with the words that it printed."""
    with tempfile.TemporaryFile() as out:
        environment = {**os.environ, "OUT": str(ws.out)}
        done = ws.client.run_in_fork(fork, ["bash", "-ec", script], env=environment, stdout=out, timeout=100)
        out.seek(0)
        return done, out.read().decode().split()


def words(ws, fork, script):
    done, printed = attempt(ws, fork, script)
    assert (done["status"], done["gaps"]) == (0, [])
    return printed


def refusal(action, *arguments, **options):
    with pytest.raises(CowfsError) as raised:
        action(*arguments, **options)
    return raised.value.code


@contextmanager
def left_running(ws, fork):
    """Leaves a process in the fork after the command that started it has ended."""
    [pid] = words(ws, fork, "sleep 100 >/dev/null 2>&1 & echo $!")
    try:
        yield int(pid)
    finally:
        kill(int(pid))
    eventually(lambda: not any(each["in_use"] for each in ws.client.forks()["forks"]))


def test_a_fork_keeps_its_writes_and_sees_neither_the_workspace_nor_other_forks(ws):
    ws.sh("mkdir d; echo 0 | tee f gone d/x; setfattr -n user.a -v b f; chmod 750 .")
    ws.mount().cowfs("fork", "a")
    ws.turn("echo later >d/x; rm gone; touch added")
    present = ws.tree()
    assert words(ws, "a", "pwd; stat -c %a .; cat gone d/x; echo a >f; mv d e; rm gone") == [
        str(ws.path),
        "750",
        *"00",
    ]
    store = ws.client.status()["store"]
    assert words(ws, "b", f"cat f d/x; ls -A {store}; echo b >f") == ["0", "later"]
    done = ws.cowfs(
        "run", "--fork", "a", "sh", "-c", "cat f e/x; getfattr --only-values -n user.a f; exit 7", status=7
    )
    assert (done.stdout, done.stderr) == ("a\n0\nb", "")
    assert words(ws, "a", "ls") == ["e", "f"]
    assert ws.tree() == present
    assert ws.json("forks")["forks"][1]["changes"] == 1
    assert "1 change" in ws.cowfs("forks").stdout


def test_a_fork_outlasts_retention_every_process_and_the_mount(ws):
    ws.sh("head -c 1M /dev/urandom >blob; sleep 0.05")
    digest = ws.sh("md5sum <blob").split()
    ws.mount("--keep-turns", "1")
    empty = ws.client.status()["store_size"]
    words(ws, "a", "head -c 8M /dev/zero >own")
    assert (
        ws.client.status()["store_size"] > empty + (7 << 20) < empty + ws.client.forks()["forks"][0]["size"]
    )
    for _ in range(3):
        ws.turn("head -c 1M /dev/urandom >blob")
    ws.client.gc()
    for pid in subprocess.check_output(["pgrep", "-f", f"fork_server {ws.root}/"]).split()[:1]:
        kill(int(pid))
    ws.kill_daemon()
    assert words(ws, "a", "md5sum <blob; stat -c %s own") == [*digest, str(8 << 20)]
    ws.client.discard("a")
    assert ws.client.status()["store_size"] < 7 << 20


def test_a_base_that_changed_with_no_record_is_named_and_is_not_shared(ws):
    ws.sh("echo 0 | tee read unread; sleep 0.05")
    ws.mount()
    assert words(ws, "a", "cat read; sleep 0.05") == ["0"]
    ws.sh("echo 1 | tee $UNDER/read $UNDER/unread; sleep 0.05")
    assert words(ws, "b", "cat read unread") == ["1", "1"]
    done, _ = attempt(ws, "a", "echo more >>unread")
    assert [gap["path"] for gap in done["gaps"]] == ["unread"]
    ws.client.fork("child", parent="a")
    assert "unread" in ws.cowfs("run", "--fork", "child", "--", "true").stderr


def test_a_second_fork_reads_a_base_without_asking_the_server_about_each_file(ws):
    ws.sh("mkdir d; seq 1000 | split -l 1 - d/; sleep 0.05")
    ws.mount()
    script = "cat d/* | wc -l"
    assert words(ws, "a", script) == ["1000"]
    server = subprocess.check_output(["pgrep", "-of", f"fork_server {ws.root}/"], text=True).strip()

    def reads():
        return int(Path(f"/proc/{server}/io").read_text().partition("syscr:")[2].split()[0])

    before = reads()
    assert words(ws, "b", script) == ["1000"]
    assert reads() - before < 500
    assert words(ws, "b", "echo 2 >>d/aa; setfattr -n user.a -v own d/ab; cat d/aa") == ["1", "2"]
    # That base has no xattrs, which says nothing about the next one.
    ws.turn("mkdir -p unread/deep; touch unread/deep/f; setfattr -n user.a -v kept unread/deep/f")
    get = "getfattr --only-values -n user.a unread/deep/f; echo"
    assert words(ws, "c", f"{script}; {get}; echo >>unread/deep/f; {get}") == ["1000", "kept", "kept"]


def test_forks_of_the_past_and_of_forks_a_hundred_deep(ws):
    ws.sh("mkdir d0; echo 0 >d0/f")
    ws.mount().turn("echo 1 >d0/f")
    ws.client.fork("0", 1)
    for depth in range(100):
        words(ws, str(depth), f"mv d{depth} d{depth + 1}; echo {depth} >>log")
        ws.client.fork(str(depth + 1), parent=str(depth))
    words(ws, "99", "rm -r ./*")
    ws.client.discard(*map(str, range(100)))
    assert words(ws, "100", "ls; cat d100/f log") == ["d100", "log", "0", *map(str, range(100))]


def test_a_fork_in_use_is_shared_copied_and_not_discarded(ws):
    ws.sh("touch gone")
    ws.mount().client.fork("idle")
    with left_running(ws, "a") as pid:
        words(ws, "a", "echo 1 >f; rm gone")
        assert os.listdir(f"/proc/{pid}/cwd") == ["f"]
        assert [each["pid"] for each in ws.client.forks()["forks"][1]["running"]] == [pid]
        assert str(pid) in ws.cowfs("discard", "idle", "a", status=3).stderr
        ws.client.fork("b", parent="a")
        words(ws, "a", "echo 2 >f")
    assert words(ws, "b", "ls; cat f") == ["f", "1"]
    assert ws.client.discard("idle", "a", "b") == {"discarded": ["idle", "a", "b"]}
    assert not list(ws.root.glob("state/stores/*/forks/layers/*"))


def test_a_killed_command_frees_its_fork(ws):
    ws.mount()
    command = [
        COWFS,
        "-C",
        ws.path,
        "run",
        "--fork",
        "a",
        "sh",
        "-c",
        "echo kept >f; echo up; exec sleep 100",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd="/") as running:
        running.stdout.readline()
        running.send_signal(signal.SIGKILL)
    eventually(lambda: not ws.client.forks()["forks"][0]["in_use"])
    assert words(ws, "a", "cat f") == ["kept"]


def test_bad_requests_lose_nothing(ws):
    ws.mount()
    words(ws, "a", "echo kept >f")
    for name in ("", "..", "a/b", "-x", "x" * 101, "a\n", "\udcff"):
        assert refusal(ws.client.fork, name) == refusal(ws.client.discard, "a", name) == "usage"
    assert refusal(ws.client.fork, "a") == "fork_exists"
    assert (
        refusal(ws.client.fork, "b", parent="no") == refusal(ws.client.discard, "a", "no") == "unknown_fork"
    )
    assert refusal(ws.client.fork, "b", 9) == "unknown_ref"
    ws.cowfs("run", "--fork", "a", "--undo-on-failure", "true", status=2)
    assert [each["name"] for each in ws.client.forks()["forks"]] == ["a"]
    assert words(ws, "a", "cat f") == ["kept"]


def test_no_cowfs_command_or_hook_in_a_fork_reaches_the_workspace(ws):
    ws.mount().turn("echo 1 >f")
    log, event = (
        ws.client.log(),
        {"hook_event_name": "UserPromptSubmit", "session_id": "s", "cwd": str(ws.path)},
    )
    commands = (
        "undo",
        "begin",
        "status",
        "run touch x",
        "mount",
        f"-C / unmount --force {ws.path}",
        "discard a",
    )
    script = "; ".join(f"(cowfs --json {command} || true) | grep -c in_fork" for command in commands)
    assert words(ws, "a", script) == ["1"] * len(commands)
    assert words(ws, "a", f"echo '{json.dumps({**event, 'prompt': 'go'})}' | cowfs hook 2>&1") == []
    assert "fork" in words(ws, "a", f"echo '{json.dumps({**event, 'prompt': '/cowfs undo'})}' | cowfs hook")
    assert (ws.client.log(), ws.sh("cat *"), ws.client.status()["mounted"]) == (log, "1", True)


@needs_root
def test_a_full_disk_is_named_and_loses_nothing(disks, ws):
    disks.mount(disk := ws.root / "disk", "ext4", 64)
    ws.mount("--store", disk / "store")
    words(ws, "a", "echo kept >f")
    ws.client.fork("unused")
    filler = fill(disk)
    assert refusal(ws.client.fork, "b") == refusal(ws.client.fork, "b", parent="a") == "store_full"
    assert refusal(attempt, ws, "unused", "true") == "store_full"
    filler.unlink()
    assert words(ws, "a", "cat f") + words(ws, "unused", "ls") == ["kept"]


@needs_root
def test_a_user_needs_no_root(ws):
    with Namespace(ws, like_a_desktop(ws.out), prefix=as_user(ALICE)) as alice:
        subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", ws.root], check=True)
        alice.sh("mkdir d; echo 1 >d/f")
        before = manifest(ws.under)
        alice.mount()
        script = "mv d e; echo 2 >>e/f; mkdir -m 0 closed"
        alice.sh(f"{COWFS} run --fork a -- sh -ec {shlex.quote(script)}; {COWFS} fork b --from a")
        seen = alice.sh(f"{COWFS} run --fork b -- sh -ec 'id -u; ls; cat e/f'")
        assert seen.split() == [str(ALICE), "closed", "e", "1", "2"]
        alice.sh(f"{COWFS} discard a b")
        assert not list(ws.root.glob("**/forks/layers/*"))
        assert manifest(ws.under) == before


def test_checkout_names_a_virtual_environment_that_leads_to_the_original(ws):
    ws.sh(f"{sys.executable} -m venv --without-pip .venv; mkdir other; touch other/pyvenv.cfg")
    ws.mount().turn("touch f")
    assert ws.client.checkout(1, ws.out / "one")["environments"] == [".venv"]
    assert "virtual environment .venv" in ws.cowfs("checkout", 1, ws.out / "two").stderr
