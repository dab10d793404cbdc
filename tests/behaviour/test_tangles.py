"""Few names, many renames and links: a forced undo of any turn has to untangle what came later.

COWFS_TANGLES=300 tries that many histories.
"""

import contextlib
import os
import random
import shutil

from behaviour.scenes import done

HISTORIES = int(os.environ.get("COWFS_TANGLES", "12"))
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


def test_a_forced_undo_never_fails_and_is_redone_exactly(ws):
    ws.mount()
    for seed in range(HISTORIES):
        rng = random.Random(seed)
        ws.turn("rm -rf ./*; mkdir d e; for name in a b d/a e/a; do echo $name >$name; done")
        turns = []
        for _ in range(4):
            with ws.client.turn() as turn:
                for _ in range(rng.randrange(4, 16)):
                    tangle(ws.path, rng)
            turns.append(turn["id"])
        tree = ws.tree()
        for turn in turns:
            report = ws.client.undo(turn, force=True)
            assert report["failures"] == [], (seed, turn)
            assert not [name for name in ws.tree() if b".cowfs-" in name], (seed, turn)
            if report["ref"]:
                done(ws.client.redo())
            assert ws.tree() == tree, (seed, turn)
