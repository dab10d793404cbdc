"""The daemon fills the kernel's caches while a turn is open and the mount is quiet."""

import os
import select
import subprocess
import time
from types import SimpleNamespace

from workspaces import eventually, guardian_of, kill

from cowfs.fs.cache import read_ahead, warming
from cowfs.fs.cache.read_ahead import ReadAhead
from cowfs.linux.unmount import abort_connection
from cowfs.locate import find_mount

SOURCES = "mkdir -p src/a src/b; for f in src/a/1 src/a/2 src/b/3; do echo text >$f; done"

# On the daemon's PYTHONPATH. The daemon never answers a request to list a directory with a hard link.
STALL = """
import os, sys, time
if "cowfs.daemon" in sys.orig_argv:
    from cowfs.fs.passthrough import Passthrough

    def stall(self, node):
        open(os.environ["STALLED"], "w").close()
        time.sleep(600)

    Passthrough.start_watching = stall
"""


def reading_requests(ws):
    counts = ws.client.status()["requests"]
    return {name: counts.get(name, 0) for name in ("lookup", "read", "readdirplus", "getattr")}


def await_reads(ws, count):
    eventually(lambda: reading_requests(ws)["read"] >= count, 60)

    def is_still():
        before = reading_requests(ws)
        time.sleep(0.5)
        return reading_requests(ws) == before

    eventually(is_still, 60)
    return reading_requests(ws)


def test_a_search_after_a_quiet_moment_sends_no_request_and_nothing_is_recorded(ws):
    ws.sh(SOURCES)
    ws.mount().client.begin()
    warmed = await_reads(ws, 3)
    assert ws.sh("grep -r text src | wc -l; test ! -e src/a/.ignore; ls -lR --color=no src >/dev/null") == "3"
    assert reading_requests(ws) == warmed
    ws.client.end()
    assert ws.client.show(1)["changes"] == []


def test_only_small_files_that_a_search_would_read_are_read(ws):
    ws.sh(
        f"""{SOURCES}; mkdir .git node_modules data $OUT/other; echo /data/ >.gitignore; mkfifo pipe
        for d in .git node_modules data $OUT/other; do echo text >$d/f; done
        head -c 2M /dev/zero >large; ln -s $OUT/other link"""
    )
    ws.mount("--also", ws.out / "other").client.begin()
    assert await_reads(ws, 4)["read"] == 4
    ws.unmount()


def test_nothing_is_read_without_an_open_turn_or_when_it_is_switched_off(ws, monkeypatch):
    ws.sh(SOURCES)
    ws.mount()
    assert await_reads(ws, 0)["readdirplus"] == 0
    ws.unmount()
    monkeypatch.setenv("COWFS_WARM_CACHE", "off")
    ws.mount().client.begin()
    assert await_reads(ws, 0)["readdirplus"] == 0


def test_reading_waits_until_other_programs_have_stopped_sending_requests(monkeypatch):
    counts, pauses, slices = iter([0, 1, 1, 2, 2, 2, 9, 10, 10, 10]), [], []
    recorder = SimpleNamespace(open_turns=SimpleNamespace(marked={"": "turn"}))
    warmer = warming.CacheWarmer(recorder, None, -1, lambda: next(counts))

    def read_a_slice():
        slices.append(len(pauses))
        if len(slices) == 2:
            recorder.open_turns.marked.clear()
        return True

    monkeypatch.setattr(warming, "time", SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic))
    monkeypatch.setattr(warmer, "_read_a_slice", read_a_slice)
    warmer.on_event("begin", "1", "", "")
    warmer.warm_once()
    assert slices == [3, 5]
    assert pauses[3] < pauses[4]


def test_a_pass_stops_at_its_limit_of_entries(ws, monkeypatch):
    ws.sh("for d in $(seq 10); do mkdir $d; for f in $(seq 10); do echo text >$d/$f; done; done")
    ws.mount()
    monkeypatch.setattr(read_ahead, "MOST_ENTRIES", 35)
    assert not ReadAhead(ws.path.stat().st_dev, ()).advance(str(ws.path), 60)
    assert reading_requests(ws)["read"] == 25


def test_an_unmount_succeeds_in_the_middle_of_a_pass(ws):
    ws.sh("mkdir $(seq 3000)")
    ws.mount().client.begin()
    eventually(lambda: reading_requests(ws)["readdirplus"], 60)
    ws.client.call("unmount")
    assert find_mount(str(ws.path)) is None


def test_a_read_that_is_never_answered_delays_no_kill(ws, monkeypatch):
    (ws.out / "sitecustomize.py").write_text(STALL)
    monkeypatch.setenv("PYTHONPATH", str(ws.out))
    monkeypatch.setenv("STALLED", str(ws.out / "stalled"))
    ws.sh("echo text >one; ln one two")
    daemon = ws.mount().client.status()["pid"]
    guardian, ended, mount = guardian_of(daemon), os.pidfd_open(daemon), find_mount(str(ws.path))
    ws.client.begin()
    try:
        eventually((ws.out / "stalled").exists, 60)
        subprocess.run(["kill", "-STOP", str(daemon), str(guardian)], check=True)
        kill(guardian)
        kill(daemon, wait=False)
        assert select.select([ended], [], [], 20)[0], "the daemon outlived SIGKILL"
    finally:
        abort_connection(mount.workspace, mount.device)
        os.close(ended)
