import fcntl
import shutil
import sys
from pathlib import Path

import pytest

from tests.packaging.installing import QUICK_COMPILER, install, run

CHECKOUT = Path(__file__).parents[2]


def _copy_and_release(copy):
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    identity = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    run("sh", "-ec", f"git init -q; git add -A; git {identity} commit -qm now", cwd=copy)
    install(copy / "scripts/release", copy / "dist", PYTHONS=sys.executable, **QUICK_COMPILER)


@pytest.fixture(scope="session")
def source(tmp_path_factory, worker_id):
    """A repository whose one commit is the checkout as it is now, with a release in dist/."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    with open(shared / "source.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "source/dist/install").exists():
            _copy_and_release(shared / "source")
    return shared / "source"
