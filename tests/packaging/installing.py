"""Running installers, and what any installation must be able to do."""

import json
import os
import subprocess
from pathlib import Path

import cowfs

# Taken before a fixture replaces HOME, so that installers keep their settings and the wheels they built.
INSTALLER_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
QUICK_COMPILER = {"CFLAGS": "-O0 -g0"}  # Optimising pyfuse3 takes most of a minute.


def run(*command, cwd="/", env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


def install(*command, cwd="/", **variables):
    changed = {name: str(value) for name, value in variables.items()}
    run(*command, cwd=cwd, env={**INSTALLER_ENVIRONMENT, **changed})


def sdist_of(source):
    return source / f"dist/cowfs-{cowfs.__version__}.tar.gz"


def wheel_of(source):
    return next(source.glob("dist/cowfs-*.whl"))


def require_working(program, ws):
    """Returns the libfuse that the daemon loaded."""
    assert run(program, "--version").split() == ["cowfs", cowfs.__version__]
    assert json.loads(run(program, "doctor", "--json"))["ok"]
    (ws.out / "completion").write_text(run(program, "completion", "bash"))
    assert "cowfs" in run("bash", "-ec", f". {ws.out}/completion; complete -p cowfs")
    (ws / "a").write_text("before\n2\n3\n")
    status = json.loads(run(program, "mount", "--json", ws.path))
    assert status["accelerated"], status["warnings"]
    loaded = Path(f"/proc/{status['pid']}/maps").read_text().split()
    run(program, "run", "--", "sh", "-c", "sed -i s/before/after/ a; mkdir d; ls", cwd=ws.path)
    assert "+after" in run(program, "diff", cwd=ws.path)
    (ws / "a").write_text("after\n2\nmine\n")
    run(program, "undo", "--merge", cwd=ws.path)
    assert {path.name: path.read_text() for path in ws.path.iterdir()} == {"a": "before\n2\nmine\n"}
    run(program, "unmount", ws.path)
    return next(word for word in loaded if "/libfuse3" in word)
