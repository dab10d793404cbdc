"""A dependency tree goes back whole or stays whole."""

import pytest
from support.scenes import configure, done, paths, texts

TREES = {"node_modules": "node_modules", "env": "env/lib/python3.11/site-packages"}


def install(packages, name, version):
    return (
        f"rm -rf {packages}/{name}*; mkdir -p {packages}/{name} {packages}/{name}-{version}.info; "
        f"echo {version} | tee {packages}/{name}/main >{packages}/{name}-{version}.info/METADATA"
    )


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("later", ["six", "another"])
def test_a_tree_with_a_later_install_stays_until_it_is_forced_back(ws, tree, later):
    ws.sh(f"mkdir env; touch env/pyvenv.cfg env/CACHEDIR.TAG; echo 0 >app; {install(TREES[tree], 'six', 14)}")
    before = ws.mount().tree()
    turn = ws.turn(f"echo 1 >app; {install(TREES[tree], 'six', 15)}")
    ws.sh(install(TREES[tree], later, 16))
    installed = texts(ws)
    report = ws.json("undo", turn, status=4)
    assert (paths(report["left"]), report["conflicts"]) == ([tree], [])
    assert texts(ws) == installed | {"app": "0"}
    done(ws.json("undo", turn, "--force"))
    assert ws.tree() == before


def test_what_using_the_packages_wrote_goes_with_them(ws):
    before = ws.mount().tree()
    turn = ws.turn(f"mkdir env; touch env/pyvenv.cfg; {install(TREES['env'], 'six', 15)}")
    ws.sh(f"cd {TREES['env']}/six; mkdir __pycache__; touch __pycache__/main.pyc")
    done(ws.client.undo(turn))
    assert ws.tree() == before


def test_an_install_while_nothing_was_mounted_holds_the_tree_too(ws):
    turn = ws.mount().turn(install("node_modules", "six", 15))
    ws.unmount()
    ws.sh(install("node_modules", "another", 1))
    installed = ws.tree()
    assert paths(ws.json("undo", turn, status=4)["left"]) == ["node_modules"]
    assert ws.tree() == installed


@pytest.mark.parametrize("first", [":", "mv node_modules/six node_modules/six.retired"], ids=["pip", "npm"])
def test_installs_go_back_one_after_the_other(ws, first):
    ws.sh(install("node_modules", "six", 14))
    before = ws.mount().tree()
    for version in (15, 16):
        ws.turn(f"{first}; {install('node_modules', 'six', version)}")
    done(ws.client.undo())
    done(ws.client.undo())
    assert ws.tree() == before


def test_a_turn_goes_back_after_a_part_of_it_did(ws):
    ws.sh(install("node_modules", "six", 14))
    before = ws.mount().tree()
    with ws.client.turn() as turn:
        for name in ("six", "another", "third"):
            with ws.client.step(name):
                ws.sh(install("node_modules", name, 15))
    done(ws.client.undo(f"{turn['id']}.3"))
    done(ws.client.undo(turn["id"], ["node_modules/another"]))
    done(ws.client.undo(turn["id"]))
    assert ws.tree() == before


def test_an_edit_by_hand_and_a_named_path_go_back_beside_a_later_install(ws):
    ws.sh(install("node_modules", "six", 14))
    edit = ws.mount().turn("echo patched >node_modules/six/main")
    addition = ws.turn("echo 1 >node_modules/six/extra")
    ws.sh(install("node_modules", "another", 1))
    installed = texts(ws)
    done(ws.client.undo(edit))
    done(ws.client.undo(addition, ["node_modules/six/extra"]))
    del installed["node_modules/six/extra"]
    assert texts(ws) == installed | {"node_modules/six/main": "14"}


@pytest.mark.parametrize("files", [3, 600])
def test_a_tree_does_not_come_back_with_a_file_missing(ws, files):
    configure(ws, 'max_file_size = "1 KiB"')
    ws.sh(
        f"mkdir -p app/env/lib; cd app/env; touch pyvenv.cfg; cd lib; touch $(seq {files}); seq 9999 >large"
    )
    report = ws.json("undo", ws.mount().turn("rm -r app"), status=4)
    assert paths(report["failures"]) == ["app/env/lib/large"]
    assert list(ws.tree()) == [b"app"]
