import json
import os
import signal
import subprocess
from pathlib import Path

from cli.terminals import Terminal
from workspaces import COWFS, eventually

from cowfs.locate import find_mount

WAIT_FOR_GO = 'touch "$OUT/started"; until [ -e "$OUT/go" ]; do sleep 0.02; done'


def start(ws, script, *flags):
    command = [COWFS, "-C", ws.path, "run", *flags, "--", "sh", "-c", script]
    process = subprocess.Popen(command, env={**os.environ, "OUT": ws.out}, stderr=subprocess.PIPE, text=True)
    eventually((ws.out / "started").exists)
    (ws.out / "started").unlink()
    return process


def changed(ws, ref):
    return [change["path"] for change in ws.client.show(ref)["changes"]]


def test_it_mounts_for_the_duration_and_is_never_underneath(ws):
    (ws / "sub").mkdir()
    command = [COWFS, "run", "--exclude", "*.o", "sh", "-c", "echo a >f; printenv PWD; exit 7"]
    done = subprocess.run(command, cwd=ws.path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, f"{ws.path}\n", "")
    assert find_mount(str(ws.path)) is None
    assert ws.client.show()["label"] == "sh -c 'echo a >f; printenv PWD; exit 7'"

    subprocess.run([COWFS, "run", "touch", "g"], cwd=ws / "sub", check=True)
    assert (changed(ws, 1), changed(ws, 2)) == (["f"], ["sub/g"])


def test_runs_that_race_share_one_mount_and_the_last_takes_it_away(ws):
    racers = [subprocess.Popen([COWFS, "-C", ws.path, "run", "touch", name]) for name in "abcd"]
    assert [racer.wait(60) for racer in racers] == [0] * 4
    assert find_mount(str(ws.path)) is None
    assert sorted(changed(ws, turn["id"]) for turn in ws.client.log()["turns"]) == [[name] for name in "abcd"]


def test_it_refuses_a_directory_that_holds_another_mount(ws):
    ws.mount()
    assert "overlaps" in ws.cowfs("-C", "..", "run", "touch", "ran", status=125).stderr
    assert not (ws.root / "ran").exists()


def test_statuses_are_those_of_env(ws):
    ws.sh("touch plain; echo 'exit 9' >no-shebang; chmod +x no-shebang")
    ws.mount()
    assert "cannot run nothing" in ws.cowfs("run", "--", "nothing", status=127).stderr
    assert "Permission denied" in ws.cowfs("run", "--", "./plain", status=126).stderr
    ws.cowfs("run", "--", "./no-shebang", status=9)
    ws.cowfs("run", "--", "sh", "-c", "kill -USR1 $$", status=128 + signal.SIGUSR1)
    assert ws.client.status()["open_turns"] == []


def test_the_command_inherits_what_it_would_without_cowfs(ws):
    (ws / "package-lock.json").touch()  # Else a machine that has pnpm would get its variables.
    ws.mount()
    probes = ["grep -E 'Sig(Blk|Ign)' /proc/self/status", "ls /proc/self/fd", "env", "echo -C x --json --"]
    prefix = "trap '' HUP CHLD; exec 7</dev/null; unset LANG LC_ALL LC_CTYPE; exec "
    for probe in probes:
        assert ws.sh(f"{prefix} cowfs run {probe}") == ws.sh(prefix + probe)


def test_signals_are_passed_on(ws):
    ws.mount()
    process = start(ws, f"trap 'echo caught >f; exit 3' TERM; {WAIT_FOR_GO}")
    process.terminate()
    assert process.wait(30) == 3
    assert changed(ws, "last") == ["f"]

    process = start(ws, f'echo $$ >"$OUT/pid"; {WAIT_FOR_GO}')
    process.kill()
    process.wait()
    eventually(lambda: not Path("/proc", (ws.out / "pid").read_text().strip()).exists())


def test_an_orphan_stays_in_its_session_and_holds_no_pipe(ws):
    ws.mount()
    script = f"(setsid sh -c '{WAIT_FOR_GO}; touch late \"$OUT/done\"' >/dev/null 2>&1 &)"
    ws.cowfs("run", "--session", "A", "sh", "-c", script, env={**os.environ, "OUT": ws.out})
    (ws.out / "go").touch()
    eventually((ws.out / "done").exists)
    assert [turn["session"] for turn in ws.client.log(["late"])["turns"]] == ["A"]


def test_undo_on_failure_takes_back_the_turns_that_the_command_marked(ws):
    ws.mount().turn("touch earlier")
    script = "touch a; cowfs begin; touch b; cowfs end; touch between; cowfs begin; touch c; exit 5"
    done = ws.cowfs("run", "--undo-on-failure", "--json", "--", "sh", "-c", script, status=5)
    assert json.loads(done.stderr)["undo"]["outcome"] == "done"
    assert os.listdir(ws.path) == ["earlier"]


def test_inside_a_turn_only_its_own_step_is_undone(ws):
    ws.mount()
    ws.cowfs("run", "sh", "-c", "touch kept; ! cowfs run --undo-on-failure sh -c 'touch lost; false'")
    assert os.listdir(ws.path) == ["kept"]


def test_it_says_when_the_daemon_died_and_the_next_run_clears_the_mount(ws):
    ws.mount()
    process = start(ws, f"touch f; {WAIT_FOR_GO}; exit 6")
    ws.kill_daemon()
    (ws.out / "go").touch()
    assert "daemon went away" in process.communicate(timeout=30)[1]
    assert process.returncode == 6
    ws.cowfs("run", "rm", "f")
    assert changed(ws, "last") == ["f"]


def has_passed_on_every_signal(shell):
    """A SIGCONT that `run` forwarded late would end the next stop."""
    run = subprocess.check_output(["pgrep", "-P", str(shell.process.pid)], text=True).strip()
    status = Path(f"/proc/{run}/status").read_text()
    return "\nState:\tS" in status and f"\nShdPnd:\t{0:016}" in status


def test_the_terminal_and_job_control_reach_the_command(ws):
    ws.mount()
    (ws.out / "agent").write_text(
        "trap 'echo interrupt >>f' INT; echo ready\n"
        'until read line && [ "$line" = quit ]; do\n'
        '  [ "$line" != pause ] || kill -STOP $$; echo "got <$line>"\n'
        "done; exit 4\n"
    )
    with Terminal("bash", "--norc", "-i", cwd=ws.path, PS1="prompt> ") as shell:
        shell.type(f"cowfs run sh {ws.out}/agent\n")
        shell.expect("ready")
        shell.type("\x03")
        shell.type("first\n")
        shell.expect("got <first>")
        for stop, resumed in (("\x1a", "fg\nhello\n"), ("pause\n", "fg\n")):
            shell.type(stop)
            shell.expect("(?s)Stopped.*prompt> ")
            shell.type(resumed)
            shell.expect("got <(hello|pause)>")
            eventually(lambda: has_passed_on_every_signal(shell))
        shell.type("quit\n")
        assert "`cowfs undo 1`" in shell.expect("prompt> ")
        shell.type("echo status $?\n")
        shell.expect("status 4")
    assert (ws / "f").read_text() == "interrupt\n"


def test_a_hang_up_reaches_the_command_when_run_leads_the_session(ws):
    ws.mount()
    with Terminal(COWFS, "run", "sh", "-c", "echo ready; exec sleep 60", cwd=ws.path) as terminal:
        terminal.expect("ready")
        terminal.hang_up()
        assert terminal.process.wait(30) == 128 + signal.SIGHUP
