"""`kill -9` loses nothing. scripts/kills does the same 500 times."""

import contextlib
import mmap
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from daemon.kills import PHASES, Killer
from workspaces import eventually

from cowfs import CowfsError


def test_a_kill_in_each_phase_loses_nothing(ws):
    killer = Killer(ws, seed=1)
    for phase in PHASES:
        getattr(killer, phase)()
    assert killer.tally["kills"] == len(PHASES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3, 4])
def test_kill_after_kill_loses_nothing(ws, seed):
    killer = Killer(ws, seed)
    for phase in ["capture", "restore", *PHASES, "capture"]:
        getattr(killer, phase)()
    assert killer.tally["capture: the tree had changed"]


def test_a_dead_mount_fails_closed_can_be_read_and_is_cleared_by_undo(ws):
    ws.sh("echo a >f")
    ws.mount().turn("echo b >f", "edit")
    ws.kill_daemon()
    with pytest.raises(OSError, match="not connected"):
        (ws / "new").touch()
    assert "dead mount" in ws.cowfs("status").stdout
    assert [turn["label"] for turn in ws.client.log()["turns"]] == ["edit"]
    assert ws.cowfs("cat", 1, "f").stdout == "a\n"
    assert ws.json("status")["state"] == "dead"
    ws.cowfs("undo")
    assert ws.sh("ls; cat f") == "f\na"


def _waits_on_its_own_mount(pid):
    with contextlib.suppress(OSError):
        stacks = [(task / "stack").read_text() for task in Path(f"/proc/{pid}/task").iterdir()]
        return any(("writeback" in stack and "fuse_" in stack) or "request_wait" in stack for stack in stacks)


def test_a_daemon_killed_while_it_waits_on_its_own_mount_hangs_nobody(both):
    both.sh("head -c 32M /dev/zero >f")
    before = both.tree()
    pid = both.mount().client.status()["pid"]
    both.client.begin()

    def step():
        with contextlib.suppress(CowfsError):
            both.client.begin_step()

    # Closing a file of a dead mount is an error too.
    with contextlib.suppress(OSError), open(both / "f", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        view[::4096] = b"x" * (len(view) // 4096)
        barrier = threading.Thread(target=step)
        barrier.start()
        while not (was_waiting := _waits_on_its_own_mount(pid)) and barrier.is_alive():
            pass
        os.kill(pid, signal.SIGKILL)
        asked = subprocess.run(["stat", "-f", both.path], capture_output=True, timeout=30)
        barrier.join()
    assert was_waiting or both.accelerated  # There, the barrier may return before its pages are written.
    assert asked.returncode == (0 if both.accelerated else 1)
    eventually(lambda: both.client.status()["state"] == ("mounted" if both.accelerated else "dead"))
    both.cowfs("undo", "--force")
    assert both.tree() == before
