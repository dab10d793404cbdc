"""A power cut: the disks come back with only what had been sent to them."""

import os
import signal
import subprocess
import time

import pytest
from workspaces import Workspace

SETUP = """
for name in rewritten appended patched deleted saved renamed; do head -c 400K /dev/urandom >$name; done
mkdir d; echo small >d/small; echo note >note; sync -f .
"""
WORK = """
head -c 500K /dev/urandom >rewritten; head -c 300K /dev/urandom >>appended; rm deleted; mv renamed d/moved
head -c 9K /dev/urandom | dd of=patched bs=1K seek=200 conv=notrunc status=none
head -c 300K /dev/urandom >t; mv t saved; echo more >>d/small; mv d e; head -c 300K /dev/urandom >new
"""
JUST_OVER_A_SECOND = 1.05


class Machine:
    def __init__(self, disks, root, points):
        self._disks, self._points = disks, points
        self.ws = Workspace(root / "disk")
        self.ws.sh(SETUP)
        self.before = self.ws.tree()
        self.daemon = self.ws.mount().client.status()["pid"]

    def lose_power(self):
        """Nothing that happens from here on outlasts `start_again`."""
        if self.daemon:
            os.kill(self.daemon, signal.SIGSTOP)
        for point in self._points:
            self._disks.keep_what_is_on(point)
        if self.daemon:
            os.kill(self.daemon, signal.SIGCONT)

    def start_again(self):
        root = self.ws.root
        self.ws.close()
        for point in self._points:
            self._disks.come_back_as_kept(point)
        self.ws = Workspace(root)
        return self.ws

    def cut(self):
        self.lose_power()
        return self.start_again()


def _machine(disks, root, monkeypatch, has_two_disks):
    points = [root / "disk", root / "state"][: 1 + has_two_disks]
    for point in points:
        disks.mount(point, "ext4", 48)
    monkeypatch.setenv("COWFS_HOME", str(points[-1] / "cowfs"))
    machine = Machine(disks, root, points)
    yield machine
    machine.ws.close()


@pytest.fixture
def machine(disks, root, monkeypatch):
    yield from _machine(disks, root, monkeypatch, has_two_disks=False)


@pytest.fixture(params=["one disk", "two disks"])
def either(request, disks, root, monkeypatch):
    yield from _machine(disks, root, monkeypatch, request.param == "two disks")


def coverage(ws):
    return [(turn["id"], turn["coverage"]) for turn in ws.client.log()["turns"]]


def test_a_turn_that_ended_a_second_before_undoes_though_its_own_writes_were_lost(either):
    either.ws.turn(WORK)
    either.ws.turn("head -c 300K /dev/urandom >>appended; echo again >>e/small")
    after = either.ws.tree()
    time.sleep(JUST_OVER_A_SECOND)
    ws = either.cut()
    assert ws.tree() != after
    assert ws.client.check()["problems"] == []
    assert coverage(ws) == [(3, "partial"), (2, "full"), (1, "full")]
    for turn in (2, 1):
        assert ws.client.undo(turn)["outcome"] == "done"
    assert ws.tree() == either.before


def test_the_pre_image_of_an_fsynced_file_is_durable_first(either):
    either.ws.client.begin()
    with open(either.ws / "note", "w") as note:
        print("synced", file=note, flush=True)
        os.fsync(note.fileno())
    either.lose_power()
    ws = either.start_again()
    assert ws.sh("cat note") == "synced"
    assert coverage(ws) == [(1, "partial")]
    assert "the machine stopped" in ws.client.undo()["gaps"][0]["reason"]
    assert ws.tree() == either.before


def test_a_turn_that_was_lost_whole_shows_as_a_gap_and_keeps_its_id(machine):
    machine.lose_power()
    assert machine.ws.turn("echo lost >note") == 1
    ws = machine.start_again()
    assert coverage(ws) == [(1, "partial")]
    assert ws.mount().turn("echo kept >note") == 2


def test_an_edit_made_after_the_cut_is_still_a_conflict(machine):
    machine.ws.turn("echo agent >note")
    time.sleep(JUST_OVER_A_SECOND)
    ws = machine.cut()
    ws.sh("echo mine >note")
    assert ws.client.undo()["outcome"] == "conflict"


def test_a_restore_that_has_returned_survives_and_can_be_redone(either):
    either.ws.turn(WORK + "sync -f $UNDER")
    worked = either.ws.tree()
    either.ws.client.undo()
    ws = either.cut()
    assert ws.tree() == either.before
    assert ws.client.redo()["failures"] == []
    assert ws.tree() == worked


def test_a_clean_unmount_leaves_no_trace_of_a_later_cut(machine):
    machine.ws.turn("echo agent >note; sync note")
    machine.ws.unmount()
    machine.daemon = None
    assert coverage(machine.cut()) == [(1, "full")]


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.05, 0.2, 0.45, 0.7, 1.0])
def test_a_cut_in_the_midst_of_work_never_damages_the_store(either, delay):
    ws = either.ws
    ws.turn("echo agent >note")
    time.sleep(JUST_OVER_A_SECOND)
    ws.client.begin()
    loop = "while :; do for f in rewritten saved; do head -c 300K /dev/urandom >$f || exit; done; done"
    with subprocess.Popen(["sh", "-c", loop], cwd=ws.path, stderr=subprocess.DEVNULL) as writer:
        time.sleep(delay)
        either.lose_power()
        writer.kill()
    ws = either.start_again()
    assert ws.client.check()["problems"] == []
    assert coverage(ws) == [(2, "partial"), (1, "full")]
    assert ws.client.undo(1)["outcome"] == "done"
    assert ws.sh("cat note") == "note"
