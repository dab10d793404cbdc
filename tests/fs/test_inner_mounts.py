"""A filesystem that is mounted inside the workspace survives an undo, in whichever namespace it is."""

import contextlib
import json

import pytest
from support.rigs import Namespace, needs_root
from workspaces import COWFS, eventually

pytestmark = needs_root


@contextlib.contextmanager
def tmpfs_elsewhere(ws, path):
    """Yields another mount namespace, as a container has, with a tmpfs at `path` that holds a file."""
    with Namespace(
        ws, f"cd {ws.path}; mount -t tmpfs scratch {path}; echo precious >{path}/f; cd /"
    ) as other:
        yield other


def await_replay(ws):
    """Watchers are told of changes in order, and an undo waits until its own have been told."""
    ws.turn("touch marker")
    ws.cowfs("undo")


@pytest.mark.parametrize(
    "moves", ["mv top/app top/app2", "mv top/app app; rmdir top", "mv top t; mv other top; mv t other"]
)
def test_a_mount_moves_back_with_its_directory(both, moves):
    both.sh("mkdir -p top/app/data other")
    both.mount()
    with tmpfs_elsewhere(both, "top/app/data") as other:
        both.turn(moves)
        both.sh("ls -R; test ! -e top/app")
        if both.accelerated:
            both.crash_daemon()
        both.cowfs("undo")
        await_replay(both)
        assert other.sh("find . -name f; cat top/app/data/f") == "./top/app/data/f\nprecious"
    assert sorted(both.tree()) == [b"other", b"top", b"top/app", b"top/app/data"]


def test_a_mount_follows_a_move_underneath(both):
    both.sh("mkdir -p app/data")
    both.mount()
    with tmpfs_elsewhere(both, "app/data") as other:
        both.sh("mv app app2", both.under)
        eventually(lambda: not (both / "app").exists())
        await_replay(both)
        assert other.sh("cat app2/data/f") == "precious"


def test_removing_a_mount_point_is_a_conflict_until_it_is_unmounted(both):
    both.mount().turn("mkdir -p app/data; touch other")
    with tmpfs_elsewhere(both, "app/data") as other:
        (conflict,) = both.json("undo", status=3)["conflicts"]
        assert (conflict["path"], "mounted on it" in conflict["reason"]) == ("app/data", True)
        both.cowfs("undo", "--force", status=None)
        assert other.sh("cat app/data/f") == "precious"
    both.cowfs("undo", "1")
    assert both.tree() == {}


def test_moving_a_file_that_is_mounted_on_is_a_conflict(ws):
    ws.sh("touch a $OUT/source")
    with Namespace(ws, "true") as space:
        space.mount()
        space.sh(f"{COWFS} run -- mv a b; mount --bind {ws.out}/source b")
        assert json.loads(space.sh(f"{COWFS} undo --json", status=3))["conflicts"]
        space.sh("mountpoint b")
