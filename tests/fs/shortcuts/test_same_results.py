"""The same seeded calls through C, through the Python handlers and through pyfuse3 must leave the same
errors, trees and history. C runs under AddressSanitizer and UndefinedBehaviorSanitizer.

COWFS_TEST_SEEDS says how many seeds to try.
"""

import os
import subprocess
from collections import defaultdict

import pytest
from fs.shortcuts import random_calls
from msgspec.structs import asdict, replace
from workspaces import Workspace

from cowfs.store import location
from cowfs.store.store import Store

SEEDS = range(int(os.environ.get("COWFS_TEST_SEEDS", 2)))
TURNS, CALLS = 3, 200


def sanitized(build, reports):
    """The environment for a daemon whose extension is checked, and which reports to files in `reports`."""
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    return {
        "SHORTCUTS_BUILD": str(build("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")),
        "LD_PRELOAD": runtime,
        "PYTHONMALLOC": "malloc",  # Python's own allocator would hide the use of a freed object.
        "ASAN_OPTIONS": f"detect_leaks=0:log_path={reports}/address",
        "UBSAN_OPTIONS": f"log_path={reports}/undefined",
    }


def history(ws, directory):
    """Every change and step, without the times of this run, and with ids numbered as they appear."""
    ids = defaultdict(lambda: len(ids), {0: 0})

    def original(mtime):
        return mtime if mtime < random_calls.FILLED_BEFORE_NS else 0

    def comparable(change):
        fields = asdict(change)
        for key in ("seq", "oid", "previous"):
            fields[key] = ids[fields[key]]
        for key in ("unlinked", "linked"):
            fields[key] = fields[key] and (ids[fields[key][0]], fields[key][1])
        for key in ("before", "after"):
            fields[key] = fields[key] and replace(
                fields[key], mtime=original(fields[key].mtime), ctime=0, ino=0
            )
        mtimes = change.directory_mtimes or {}
        return fields | {"directory_mtimes": {ids[oid]: original(mtimes[oid]) for oid in mtimes}}

    store = Store(directory, str(ws.path), location.identity_of(ws._under))
    try:
        changes = [comparable(change) for change in store.changes() if change.step[0] > 0]
        return changes + [
            (step.id, ids[step.first], ids[step.last]) for step in store.all_steps() if step.id[0] > 0
        ]
    finally:
        store.abandon()


def play(directory, accelerated, variables):
    directory.mkdir()
    ws = Workspace(directory, accelerated)
    try:
        for seed in SEEDS:
            (ws / str(seed)).mkdir()
            random_calls.fill(ws / str(seed))
        before = ws.tree()
        ws.cowfs("mount", *[] if accelerated else ["--no-accelerator"], env=os.environ | variables)
        outcomes, trees = [], []
        for seed in SEEDS:
            calls = random_calls.RandomCalls(ws / str(seed), seed)
            for _ in range(TURNS):
                with ws.client.turn():
                    outcomes += [calls.next() for _ in range(CALLS)]
                trees.append(ws.tree())
            outcomes.append(calls.close())
        status = ws.client.status()
        assert (status["accelerated"], status["restarts"]) == (accelerated, 0)
        assert ws.client.check()["problems"] == []
        for _ in trees:
            assert ws.client.undo()["outcome"] == "done"
        assert ws.tree() == before
        ws.client.gc()  # Held files become chunks, whose hashes the records then have.
        ws.unmount()
        return {"outcomes": outcomes, "trees": trees, "history": history(ws, status["store"])}
    finally:
        ws.close()


@pytest.mark.timeout(120 + 30 * len(SEEDS))
def test_three_ways_agree(root, build, declined):
    reports = root / "reports"
    reports.mkdir()
    try:
        through_c = play(root / "c", True, sanitized(build, reports))
    finally:
        assert [report.read_text() for report in reports.iterdir()] == []
    left_by_c = declined()
    others = {"handlers": play(root / "handlers", True, {"SHORTCUTS_OFF": "1"})}
    everything = declined()
    others["pyfuse3"] = play(root / "pyfuse3", False, {})
    for method, count in everything.items():
        assert left_by_c[method] < count * 0.8, f"C carried out too few: {left_by_c} of {everything}"
    for way, results in others.items():
        for key, expected in results.items():
            for index, (ours, theirs) in enumerate(zip(through_c[key], expected, strict=True)):
                assert ours == theirs, f"{key}[{index}] differs between C and {way}"
    for log in root.glob("state/stores/*/daemon.log"):
        assert "Traceback" not in log.read_text(errors="replace")
