"""Nothing deadlocks, and one slow operation holds up no other."""

import contextlib
import os
import random
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from workspaces import eventually

from cowfs import Client, CowfsError

WRITER = """
import mmap, os, random, shutil, sys
random.seed(sys.argv[1])
def name(): return f"d{random.randrange(3)}/f{random.randrange(8)}"
def write(mode, size):
    with open(name(), mode) as file: file.write(random.randbytes(size))
def store():
    with open(name(), "r+b") as file, mmap.mmap(file.fileno(), 0) as view: view[:1] = random.randbytes(1)
def sync():
    with open(name(), "rb") as file: file.read(); os.fsync(file.fileno())
operations = [
    lambda: write("wb", 5000), lambda: write("ab", 100), lambda: write("r+b", 100), store, sync,
    lambda: random.random() < 0.05 and write("wb", 3 << 20), lambda: os.unlink(name()),
    lambda: os.rename(name(), name()), lambda: os.link(name(), name()), lambda: os.chmod(name(), 0o600),
    lambda: os.makedirs(os.path.dirname(name())), lambda: os.listdir(os.path.dirname(name())),
    lambda: random.random() < 0.05 and shutil.rmtree(os.path.dirname(name())),
]
while True:
    try: random.choice(operations)()
    except (FileNotFoundError, FileExistsError, ValueError): pass
    except OSError as error:
        if error.errno not in (39, 116): raise  # not empty; a restore removed it while it was open
"""


@contextlib.contextmanager
def writers(workspace, count=8):
    """Gives a function that kills one at random and starts another."""
    running = []

    def start():
        command = [sys.executable, "-IS", "-c", WRITER, str(random.random())]
        running.append(subprocess.Popen(command, cwd=workspace.path))

    def kill(process):
        running.remove(process)
        process.kill()
        # A store into a mapping of a file that another has just cut short gives SIGBUS anywhere.
        assert process.wait(60) in (-signal.SIGKILL, -signal.SIGBUS)

    for _ in range(count):
        start()
    try:
        yield lambda: (kill(random.choice(running)), start())
    finally:
        for process in running:
            process.kill()
        while running:
            kill(running[0])


@pytest.mark.parametrize("seconds", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_restores_eviction_and_queries_under_eight_writers_that_get_killed(both, seconds):
    both.sh("mkdir d0 d1 d2; for n in 0 1 2; do seq 5000 >d$n/f$n; done")
    before = both.mount("--keep-turns", "3").tree()
    both.client.checkpoint("start")
    deadline = time.monotonic() + seconds

    def repeat(*calls):
        with Client(both.path, timeout=60) as client:
            while time.monotonic() < deadline:
                for method, params in calls:
                    try:
                        failures = client.call(method, params).get("failures", [])
                        assert all("purged" in each["reason"] for each in failures), failures
                    except CowfsError as error:
                        if error.code not in ("unknown_ref", "expired_ref"):
                            raise
                    time.sleep(0.05)

    force = {"force": True}
    with writers(both) as replace_one, ThreadPoolExecutor() as pool:
        callers = [
            pool.submit(repeat, ("begin", {}), ("step", {}), ("status", {}), ("end", {})),
            pool.submit(repeat, ("undo", force), ("redo", force), ("restore", {"ref": "start", **force})),
            pool.submit(
                repeat, ("gc", {}), ("log", {}), ("diff", {"stat": True}), ("quarantine.purge", {"all": True})
            ),
        ]
        while time.monotonic() < deadline:
            time.sleep(0.1)
            replace_one()
        for caller in callers:
            caller.result()
    assert both.client.restore("start", force=True)["failures"] == []
    assert both.tree() == before
    assert both.client.check()["ok"]


def test_a_forced_unmount_ends_the_daemon_whatever_is_under_way(both):
    both.sh("mkdir d; touch d/f")
    daemon = os.pidfd_open(both.mount().client.status()["pid"])
    # Each new name underneath sends one of the daemon's threads into the kernel, for the directory's lock.
    loop = "n=0; while : >d/$0$((n++ % 50)) && rm d/$0*; do :; done"
    above = [subprocess.Popen(["bash", "-c", loop, name], cwd=both.path, stderr=-3) for name in "abc"]
    below = subprocess.Popen(["bash", "-c", "while :; do : >d/u$((n++)); done"], cwd=both.under)
    try:
        time.sleep(0.3)
        both.cowfs("unmount", "--force")
        assert select.select([daemon], [], [], 20)[0]
        assert [process.wait(20) is not None for process in above] == [True] * 3
    finally:
        os.close(daemon)
        for process in (below, *above):
            process.kill()
            process.wait()
    assert both.client.check()["ok"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_saving_2_gib_holds_up_nothing_else(both):
    both.sh("mkdir big other; echo 0 >big/beside; for n in $(seq 3000); do echo $n >other/$n; done")
    with open(both / "big/file", "wb") as file:
        block = os.urandom(1 << 20)
        for number in range(2048):
            file.write(
                b"".join(b"%16d" % number + block[at + 16 : at + 65536] for at in range(0, 1 << 20, 65536))
            )
    both.mount("--max-store-size", "8G").sh("cat big/beside; ls big")
    both.client.begin()
    # A file that can still be written underneath is copied, where any other would be held at once.
    writable = os.open(both.under / "big/file", os.O_WRONLY)
    removal = threading.Thread(target=os.unlink, args=[both / "big/file"])
    started = time.monotonic()
    removal.start()
    eventually(lambda: both.client.status()["store_size"] > 16 << 20)
    (both.under / "big/new").touch()  # Its invalidation waits for the directory, which the unlink holds.
    rounds, slowest = 0, 0.0
    while removal.is_alive() and rounds < 2999:
        rounds += 1
        began = time.monotonic()
        assert (both / f"other/{rounds}").read_text() == f"{rounds}\n"
        (both / f"other/{rounds}").write_text("through the mount")
        assert (both / "big/beside").read_text() == "0\n"
        assert both.client.status()["mounted"]
        slowest = max(slowest, time.monotonic() - began)
        (both.under / f"other/{rounds}").write_text("underneath")
        eventually(lambda: (both / f"other/{rounds}").read_text() == "underneath")  # noqa: B023
    removal.join()
    os.close(writable)
    print(
        f"saved in {time.monotonic() - started:.1f} s; {rounds} rounds meanwhile, the slowest {slowest:.3f} s"
    )
    assert rounds >= 5
    assert both.client.undo(paths=["big/file"], force=True)["outcome"] == "done"
    assert (both / "big/file").stat().st_size == 2 << 30
