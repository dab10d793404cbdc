"""A query gives way to a restore, stops once its caller has gone, and costs in proportion to the history."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
from support.scenes import done
from workspaces import COWFS, eventually

# Loaded by each cowfs process: a search goes on while `endless` exists, and has `reading` exist meanwhile.
ENDLESS_SEARCH = """
import os, sys, time
if "cowfs" in " ".join(sys.orig_argv):
    from cowfs.review import text_filter
    real = text_filter.count_differs

    def count_differs(versions, old, new, text):
        open("{out}/reading", "w").close()
        try:
            while os.path.exists("{out}/endless"):
                versions.content(old or new)
                time.sleep(0.001)
        finally:
            os.unlink("{out}/reading")
        return real(versions, old, new, text)

    text_filter.count_differs = count_differs
"""


@pytest.fixture
def search(ws, monkeypatch):
    """Starts a `log -S` that goes on until `endless` is removed, in a history of three turns."""
    (ws.out / "sitecustomize.py").write_text(ENDLESS_SEARCH.format(out=ws.out))
    monkeypatch.setenv("PYTHONPATH", str(ws.out), prepend=os.pathsep)
    ws.mount()
    for word in ("needle", "hay", "straw"):
        ws.turn(f"echo {word} >f")
    started = []

    def start():
        (ws.out / "endless").touch()
        command = [COWFS, "-C", ws.path, "log", "-S", "needle", "--json"]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd="/"))
        eventually((ws.out / "reading").exists, 60)
        return started[-1]

    yield start
    (ws.out / "endless").unlink(missing_ok=True)
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("mounted", [True, False])
def test_restores_go_ahead_of_a_query_which_then_answers_for_the_state_they_left(ws, search, mounted):
    if not mounted:
        ws.unmount()
    query = search()
    for restore in (ws.client.undo, ws.client.redo) * 2 + (ws.client.undo,) * 2:
        done(restore())
        eventually((ws.out / "reading").exists, 60)
    assert (ws / "f").read_text() == "needle\n"
    (ws.out / "endless").unlink()
    answer = json.loads(query.communicate(timeout=60)[0])
    assert [(turn["id"], turn["undone"]) for turn in answer["turns"]] == [(2, True), (1, False)]
    assert answer["unsearched"] == []


def test_a_short_query_and_a_preview_go_ahead_of_a_long_query(ws, search):
    query = search()
    assert len(ws.client.log()["turns"]) == 3
    assert ws.client.undo(dry_run=True)["outcome"] == "planned"
    assert query.poll() is None


def test_a_query_stops_when_its_caller_is_interrupted(ws, search):
    search().send_signal(signal.SIGINT)
    eventually(lambda: not (ws.out / "reading").exists())
    assert (ws.out / "endless").exists()


def test_an_export_whose_reader_has_stalled_holds_up_no_undo(ws):
    (ws / "f").write_bytes(original := os.urandom(6 << 20))
    ws.mount().turn("echo small >f")
    with subprocess.Popen([COWFS, "-C", ws.path, "export", "-"], stdout=subprocess.PIPE, cwd="/") as export:
        head = export.stdout.read(1)
        done(ws.client.undo())
        (ws.out / "archive").write_bytes(head + export.stdout.read())
    assert (export.returncode, (ws / "f").read_bytes()) == (0, original)
    copy = ws.out / "copy"
    ws.sh(f"mkdir {copy}; echo small >{copy}/f; cowfs -C {copy} import --force $OUT/archive", cwd="/")
    assert ws.sh(f"cowfs -C {copy} cat 1 f | wc -c", cwd="/") == str(len(original))


def change_in_every_way(ws, turns):
    for number in range(turns):
        with ws.client.turn():
            (ws / "rewritten").write_text(f"{number}\n")
            (ws / "new").write_text(f"{number}\n")
            os.rename(ws / "new", ws / "saved")
            os.rename(*[ws / "one", ws / "other"][:: -1 if number % 2 else 1])
            with open(ws / "log", "a") as log:
                log.write("line\n")


def lines_run(action):
    """A measure of work that does not depend on the machine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if "/cowfs/history/" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


def test_a_search_and_the_log_of_a_path_cost_in_proportion_to_the_history(ws):
    ws.sh("seq 60000 >log; touch one quiet")
    queries = [{"search": "absent"}, *({"paths": [path]} for path in ("rewritten", "saved", "log", "quiet"))]
    costs = []
    for turns in (60, 180):
        change_in_every_way(ws.mount(), turns)
        ws.unmount()
        ws.client.log(n=0)
        costs.append([lines_run(partial(ws.client.call, "log", {"n": 0, **query})) for query in queries])
    assert all(late < 4.8 * early for early, late in zip(*costs, strict=True)), costs
