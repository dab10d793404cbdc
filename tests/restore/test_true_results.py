"""Cases in which a restore could exit with 0 and yet leave the tree or a build wrong."""

import os

import pytest
from support.scenes import done


def test_a_file_is_found_by_its_new_name_in_a_large_turn(ws):
    ws.sh("echo old | tee a b")
    ws.mount().turn("echo agent | tee a b; mkdir many; cd many; seq 1100 | xargs touch")
    ws.sh("mv b renamed")
    done(ws.client.undo(1, ["a", "renamed"]))
    assert ws.sh("cat a renamed").split() == ["old", "old"]


@pytest.mark.parametrize("order", [(2, 3), (3, 2)])
def test_the_names_of_one_file_come_back_linked_in_either_order(ws, order):
    ws.sh("echo old >a; ln a b")
    ws.mount()
    for script in ("echo new >a", "rm a", "rm b"):
        ws.turn(script)
    for turn in (*order, 1):
        done(ws.client.undo(turn))
    assert os.path.samefile(ws / "a", ws / "b")
    assert (ws / "b").read_text() == "old\n"


PROJECT = """
mkdir -p src/deep; echo a >src/a; echo b >src/deep/b; seq -f src/deep/empty%g 300 | xargs touch
echo u >untracked
printf 'out: $(shell find src -type f | sort)\\n\\tcat $^ >out\\n' >Makefile
find . -type f -exec touch -d 2001-01-01 {} +; git init -q; git add src Makefile; git commit -qm start
"""


@pytest.mark.parametrize(
    "damage",
    [
        "rm src/deep/b",
        "git rm -q src/deep/b; git commit -qm remove",
        "mv src/deep/b b",
        "mv src/deep deep",
        "rm -r src/deep; seq -f new%g 300 | xargs touch",
    ],
)
def test_make_rebuilds_what_was_built_while_a_source_was_gone(ws, damage):
    ws.sh(PROJECT)
    old = (ws / "untracked").stat().st_mtime_ns
    ws.mount().turn(f"{damage}; rm untracked")
    assert ws.sh("make -s; cat out") == "a"
    done(ws.client.undo(1))
    assert ws.sh("make -s; cat out").split() == ["a", "b"]
    assert [(ws / name).stat().st_mtime_ns for name in ("untracked", "src/a")] == [old, old]


def test_a_source_keeps_its_mtime_if_nothing_was_built_or_with_keep_times(ws):
    ws.sh(PROJECT)
    old = (ws / "src/a").stat().st_mtime_ns
    ws.mount().turn("rm src/a; make -s")
    ws.sh("git status")
    done(ws.client.undo(1))
    assert (ws / "src/a").stat().st_mtime_ns == old
    turn = ws.turn("rm src/a")
    ws.sh("make -s")
    done(ws.client.undo(turn, keep_times=True))
    assert (ws / "src/a").stat().st_mtime_ns == old
