"""Few names, many renames and links: an undo has to untangle them, and a forced one what came later too.

COWFS_TANGLES=300 tries that many histories.
"""

import contextlib
import os
import random
import shutil

import pytest
from support.scenes import done

# The last three cases cover a directory that is moved aside, a directory in the way that another action
# empties, and two files that would come back under one name.
SEEDS = sorted({*range(int(os.environ.get("COWFS_TANGLES", "12"))), 26, 145, 567})
NAMES = ["a", "b", "c", "d", "d/a", "d/b", "e", "e/a"]


def tangle(top, rng):
    one, other = (top / rng.choice(NAMES) for _ in range(2))
    operations = [
        *[lambda: one.write_bytes(rng.randbytes(8))] * 3,
        *[lambda: one.rename(other)] * 4,
        *[lambda: os.link(one, other)] * 2,
        lambda: one.chmod(rng.choice([0o700, 0o755])),
        lambda: shutil.rmtree(one),
        one.unlink,
        one.mkdir,
    ]
    with contextlib.suppress(OSError):
        rng.choice(operations)()


def shuffle_directories(top, rng):
    def directory():
        return top / rng.choice(["d", "e", "f", "d/d", "e/d", "f/d"])

    one, other = directory(), directory()
    file, other_file = (directory() / rng.choice("abd") for _ in range(2))

    def replace():
        if one.is_dir() and not one.is_relative_to(other):
            shutil.rmtree(other)
            one.rename(other)

    operations = [
        *[lambda: file.write_bytes(rng.randbytes(8))] * 3,
        *[lambda: one.rename(other), one.mkdir, replace] * 2,
        lambda: other.is_relative_to(one) or shutil.copytree(one, other),
        lambda: file.rename(other_file),
        lambda: os.link(file, other_file),
        lambda: one.chmod(rng.choice([0o700, 0o755])),
        lambda: shutil.rmtree(one),
        file.unlink,
    ]
    with contextlib.suppress(OSError):
        rng.choice(operations)()


@pytest.mark.parametrize("operation", [tangle, shuffle_directories])
def test_a_forced_undo_never_fails_and_is_redone_exactly(ws, operation):
    ws.mount()
    for seed in SEEDS:
        rng = random.Random(seed)
        ws.turn("rm -rf ./*; mkdir d e; for name in a b d/a e/a; do echo $name >$name; done")
        turns = []
        for _ in range(4):
            with ws.client.turn() as turn:
                for _ in range(rng.randrange(4, 16)):
                    operation(ws.path, rng)
            turns.append(turn["id"])
        tree = ws.tree()
        for turn in turns:
            report = ws.client.undo(turn, force=True)
            assert report["failures"] == [], (seed, turn)
            assert not [name for name in ws.tree() if b".cowfs-" in name], (seed, turn)
            if report["ref"]:
                done(ws.client.redo())
            assert ws.tree() == tree, (seed, turn)


@pytest.mark.parametrize("operation", [tangle, shuffle_directories])
def test_going_straight_back_is_exact(ws, operation):
    ws.mount()
    for seed in SEEDS:
        rng = random.Random(seed)
        ws.turn("rm -rf ./*; mkdir -p d/d e; for name in a b d/a d/b d/d/a e/a; do echo $name >$name; done")
        first = ws.tree()
        ws.client.checkpoint(f"start-{seed}")
        for _ in range(3):
            before = ws.tree()
            with ws.client.turn() as turn:
                for _ in range(rng.randrange(8, 40)):
                    operation(ws.path, rng)
            after = ws.tree()
            if after != before:
                done(ws.client.undo(turn["id"]))
                assert ws.tree() == before, (seed, turn["id"])
                done(ws.client.redo())
                assert ws.tree() == after, (seed, turn["id"])
        assert ws.client.restore(f"start-{seed}")["failures"] == []
        assert ws.tree() == first, seed


def test_two_names_of_a_file_that_came_back_one_at_a_time_both_go_again(ws):
    turn = ws.mount().turn("echo x >a; ln a b")
    undone = done(ws.client.undo())["ref"]
    for name in "ab":
        done(ws.client.undo(undone, paths=[name]))
    assert (ws / "a").samefile(ws / "b")
    done(ws.client.undo(turn))
    assert ws.tree() == {}
