"""Best of N on a Ray cluster: python best_of_n_ray.py [--copy] REPOSITORY TESTS ATTEMPT...

Every node needs cowfs, and must be able to clone REPOSITORY. It clones it once, and forks that base for each
task. Ray schedules the tasks, and repeats those of a node that dies. The winner's patch goes to winner.patch.
With --copy each task uses `cp -a` instead of a fork, for comparison.
"""

import argparse
import fcntl
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import cowfs

QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
COWFS = [sys.executable, "-m", "cowfs"]


def node_directory():
    context = ray.get_runtime_context()
    return Path(tempfile.gettempdir(), f"best-of-n-{context.get_job_id()}-{context.get_node_id()[:12]}")


def node_base(repository, mounted):
    """The first task on a node makes its base, and the others wait for that."""
    top = node_directory()
    top.mkdir(0o700, exist_ok=True)
    with open(top / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (top / "base").exists():
            subprocess.run(["git", "clone", "--quiet", "--", repository, top / "base"], check=True)
        if mounted and not (top / "ready").exists():
            # Not `with cowfs.mount`, because this mount must outlive the task.
            subprocess.run([*COWFS, "mount", top / "base", "--store", top / "store"], check=True, **QUIET)
            (top / "ready").touch()
    return top / "base"


@ray.remote(max_retries=3)
def in_a_fork(repository, script, tests):
    with cowfs.Client(node_base(repository, mounted=True)) as client:
        name = uuid.uuid4().hex
        client.fork(name)
        try:
            client.run_in_fork(name, ["sh", "-c", script], **QUIET)
            patch = client.diff(fork=name, no_ignored=True)["patch"]
            return client.run_in_fork(name, ["sh", "-c", tests], **QUIET)["status"] == 0, patch
        finally:
            client.discard(name)


@ray.remote(max_retries=3)
def in_a_copy(repository, script, tests):
    base = node_base(repository, mounted=False)
    with tempfile.TemporaryDirectory(dir=base.parent) as copy:
        subprocess.run(["cp", "-a", f"{base}/.", copy], check=True)
        subprocess.run(script, shell=True, cwd=copy, **QUIET)
        patch = subprocess.check_output("git add -A && git diff --cached", shell=True, cwd=copy, text=True)
        return subprocess.run(tests, shell=True, cwd=copy, **QUIET).returncode == 0, patch


@ray.remote(max_retries=0)
def remove_base():
    top = node_directory()
    if (top / "ready").exists():
        subprocess.run([*COWFS, "unmount", top / "base"], check=True, **QUIET)
    subprocess.run(["rm", "-rf", top], check=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--copy", action="store_true")
parser.add_argument("repository")
parser.add_argument("tests")
parser.add_argument("attempts", nargs="+")
given = parser.parse_args()

ray.init(address="auto")
task, started = in_a_copy if given.copy else in_a_fork, time.monotonic()
try:
    results = ray.get([task.remote(given.repository, script, given.tests) for script in given.attempts])
    rate = len(results) / (time.monotonic() - started)
finally:
    nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], False) for node in ray.nodes() if node["Alive"]]
    ray.wait(
        [remove_base.options(scheduling_strategy=node).remote() for node in nodes], num_returns=len(nodes)
    )

for script, (passed, patch) in zip(given.attempts, results, strict=True):
    print(f"{'passed' if passed else 'failed'} {len(patch.splitlines()):5} lines  {script}")
print(f"{rate:.2f} attempts per second")
if not (patches := [patch for passed, patch in results if passed]):
    sys.exit("No attempt passed.")
Path("winner.patch").write_text(min(patches, key=len), errors="surrogateescape")
