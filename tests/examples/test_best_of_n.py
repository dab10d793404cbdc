"""The examples that run several attempts in forks and keep the best."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from workspaces import environment

EXAMPLES = Path(__file__).parents[2] / "examples"
RAY = "ray==2.61.*"
PROJECT = """
echo 'def add(a, b): return a - b' >calc.py
echo 'import calc; assert calc.add(2, 3) == 5' >check.py
git init -q; git add .; git commit -qm 'Add a calculator'
"""
TESTS = f"touch left-by-the-tests; {sys.executable} -B check.py 2>/dev/null"
WRONG, WORDY, BEST = "sed -i s/-/*/ calc.py", "sed -i s/-/+/ calc.py; seq 9 >notes", "sed -i s/-/+/ calc.py"


def verdicts(output):
    return [line.split()[0] for line in output.splitlines() if " lines  " in line]


def test_the_shortest_attempt_that_passes_is_adopted(ws):
    ws.sh(f"{PROJECT}\necho uncommitted >.env")
    command = [sys.executable, EXAMPLES / "best_of_n.py", ws.path, f"test -e .env && {TESTS}"]
    done = subprocess.run([*command, WRONG, WORDY, BEST], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert verdicts(done.stdout) == ["failed", "passed", "passed"]
    assert ws.sh("ls; cat calc.py").splitlines() == ["calc.py", "check.py", "def add(a, b): return a + b"]
    assert ws.client.forks()["forks"] == []
    ws.cowfs("undo")
    assert ws.sh("git status -s") == "?? .env"


@pytest.fixture(scope="module")
def ray_directory():
    """Ray is no dependency of cowfs, so it is installed apart from the environment's own packages."""
    target = Path(sys.prefix, "ray")
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--target", target, RAY]
    subprocess.run([sys.executable, "-m", "uv", *install], check=True)
    return target


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_ray_repeats_the_attempt_of_a_node_that_is_killed(ray_directory, ws):
    ws.sh(PROJECT)
    signals = ws.out / "signals"
    signals.mkdir()
    waiting = f"mktemp -p {signals} started.XXXXXX; until test -e {signals}/killed; do sleep 0.1; done"
    attempts = [f"{waiting}; {script}" for script in (WRONG, BEST, WORDY)]
    isolate = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    isolate += ["--map-root-user"] * (os.geteuid() != 0) + ["bash", "-c", '"$@"; exit $?', "init"]
    cluster = [sys.executable, Path(__file__).with_name("two_ray_nodes.py"), signals]
    example = [sys.executable, EXAMPLES / "best_of_n_ray.py", ws.path, TESTS, *attempts]
    done = subprocess.run(
        [*isolate, *cluster, *example],
        cwd=ws.out,
        env={**environment(ws.root), "PYTHONPATH": str(ray_directory), "TMPDIR": str(ws.root)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert verdicts(done.stdout) == ["failed", "passed", "passed"]
    assert len(list(signals.glob("started.*"))) == len(attempts) + 1
    assert len(list(ws.root.glob("best-of-n-*"))) == 1, "only the dead node's base remains"
    assert ws.sh('git apply "$OUT/winner.patch"; git status -s; cat calc.py').splitlines() == [
        "M calc.py",
        "def add(a, b): return a + b",
    ]
