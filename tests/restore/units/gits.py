"""Real git, in each of its formats, and what it says of a repository."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

INIT = {
    "files": "git init -q --template= -b main",
    "reftable": "git init -q --template= -b main --ref-format=reftable",
}


@cache
def _directory_of_a_git_with_reftable():
    for directory in (Path(sys.prefix, "git/bin"), *map(Path, os.get_exec_path())):
        if (directory / "git").exists():
            usage = subprocess.run([directory / "git", "init", "-h"], capture_output=True, text=True, cwd="/")
            if "ref-format" in usage.stdout + usage.stderr:
                return directory
    return None


def use_git_for(ref_format, monkeypatch):
    """Reftable came with git 2.45. scripts/setup puts a newer git in the virtual environment if it can."""
    if ref_format == "reftable":
        directory = _directory_of_a_git_with_reftable()
        if directory is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs git 2.45 or newer")
        monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    # Nothing may go on in the background once a command has returned.
    for name, value in (("COUNT", "1"), ("KEY_0", "maintenance.auto"), ("VALUE_0", "false")):
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)


def git(directory, *args, check=True):
    """For looking only: it refreshes no index."""
    done = subprocess.run(
        ["git", "--no-optional-locks", *args], cwd=directory, capture_output=True, text=True, timeout=100
    )
    assert not check or done.returncode == 0, (args, done.stdout, done.stderr)
    return done.stdout.strip()


def require_sound(directory):
    git(directory, "-c", "core.multiPackIndex=false", "fsck", "--full", "--strict", "--no-dangling")


class State(NamedTuple):
    refs: dict[str, str]  # without the stash
    head: str  # a ref, or a commit
    staged: str
    stash: list[str]


def state_of(directory):
    lines = git(directory, "for-each-ref", "--format=%(refname) %(objectname) %(HEAD)").splitlines()
    refs = dict(line.split()[:2] for line in lines)
    head = next((line.split()[0] for line in lines if line.endswith("*")), None)
    head = (
        head
        or git(directory, "symbolic-ref", "-q", "HEAD", check=False)
        or git(directory, "rev-parse", "HEAD")
    )
    stash = git(directory, "rev-list", "-g", "refs/stash").split() if refs.pop("refs/stash", None) else []
    return State(refs, head, git(directory, "ls-files", "--stage"), stash)
