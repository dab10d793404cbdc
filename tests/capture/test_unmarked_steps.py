"""Unmarked steps: a person's saves each get one, and a server's writes do not."""

import time
from datetime import datetime

import pytest
from support.scenes import done, running, texts
from workspaces import eventually

from cowfs.capture.recorder import Recorder
from cowfs.daemon import opening
from cowfs.settings import Settings
from cowfs.workspace import unmarked_turns


def test_each_save_can_be_had_while_a_server_writes(ws):
    ws.sh("echo 0 >f")
    ws.mount()
    with open(ws / "log", "ab", buffering=0) as log:

        def ended_steps():
            log.write(b"request\n")
            (ws / "status.tmp").write_text("up")
            (ws / "status.tmp").rename(ws / "status")
            time.sleep(0.1)
            return [
                step
                for turn in ws.client.log(["f"], steps=True)["turns"]
                for step in turn["steps"]
                if step["ended"]
            ]

        for number in (1, 2):
            ws.sh(f"echo {number} >f")
            steps = eventually(lambda: len(found := ended_steps()) == number and found, 60)  # noqa: B023
    assert [ws.client.cat(step["id"], "f", after=True) for step in steps] == [b"1\n", b"2\n"]
    assert len(ws.client.log()["turns"]) == 1
    assert {"+1", "+2"} <= set(ws.cowfs("log", "-p", "f").stdout.splitlines())


def test_a_time_inside_a_run_can_be_restored(ws):
    with running(ws.mount(), "echo 1 >f; echo work >new; pause; echo 2 >f; rm new"):
        eventually(lambda: ws.client.show(1)["steps"][0]["ended"], 60)
        moment = f"@{datetime.now().isoformat()}"
    report = done(ws.client.restore(moment))
    assert (texts(ws), report["reached"][:20]) == ({"f": "1", "new": "work"}, moment[:20])


class Day:
    """A workspace with no mount, whose clocks run only when they are told to."""

    def __init__(self, workspace, monkeypatch):
        self.workspace, self.passed = workspace, 0.0
        for name, unit in (("time", 1), ("monotonic", 1), ("time_ns", 10**9)):
            monkeypatch.setattr(time, name, self._ahead(getattr(time, name), unit))

    def _ahead(self, clock, unit):
        return lambda: clock() + int(self.passed * unit)

    def write(self, name, append):
        recorder: Recorder = self.workspace.recorder
        with recorder.lock:
            node, info = recorder.tree.lookup(recorder.tree.root, name)
            step = recorder.sessions.step_for(0, 0, node)
            recorder.editor.write(step, node, info.st_size if append else 0, b"%d" % self.passed)

    def wait(self, seconds):
        for part in (0.1, 2, seconds - 2.1):
            self.passed += part
            self.workspace.unmarked_turns.end_what_is_due()

    def counts(self):
        store = self.workspace.store
        return store.state.turns, len(list(store.all_steps()))


@pytest.fixture
def day(ws, monkeypatch):
    ws.sh("echo 0 | tee server mine")
    path = str(ws.path)
    workspace = opening.open_workspace(
        path, opening.open_directory(path), str(ws.out / "store"), Settings(), lambda: None
    )
    yield Day(workspace, monkeypatch)
    opening.close_workspace(workspace)


@pytest.mark.parametrize(("append", "most_steps"), [(True, 30), (False, 200)])
def test_a_server_floods_nothing_and_hides_no_save(day, append, most_steps):
    for _ in range(1400):
        day.write(b"server", append)
        day.wait(5)
    turns, steps = day.counts()
    assert turns == 2 and steps <= most_steps
    for _ in range(10):
        day.write(b"server", append)
        day.write(b"mine", append=False)
        day.wait(3)
    assert day.counts()[1] >= steps + 9


def test_a_job_that_comes_back_every_few_minutes_stays_in_one_turn(day):
    for _ in range(30):
        day.write(b"server", append=False)
        day.wait(unmarked_turns.IDLE_SECONDS + 30)
    assert day.counts() == (5, 30)
