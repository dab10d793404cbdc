"""The undo of a large `rm -rf`, which takes a path of its own."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from restore.model.unmounted import scratch_directory, served
from support.scenes import done, kinds, paths
from workspaces import manifest

from cowfs.capture.batch_restore import BatchRestorer
from cowfs.restore import deleted_trees
from cowfs.review import file_pairs

TREE = """
    mkdir -p top/{1..12}/{deep,empty}; for f in top/{1..12}/{.,deep}/{1..22}; do echo $f >$f; done
    cd top; : >1/blank; head -c 200001 /dev/urandom >1/blocks; ln -s 1 1/link
    chmod 400 1/1; chmod 2770 1/deep; chmod 777 1/2
    [[ $UID != 0 ]] || chown -h 7:8 1/3 1/link 1/empty
    ln 2/1 3/twin; mkfifo 2/pipe; setfattr -n user.k -v v 2/2; truncate -s 3M 2/sparse; chmod 4755 2/3
    touch -h -d 2001-02-03 1/4 1/link 1/deep 4 ."""


def fill(path):
    subprocess.run(["bash", "-ec", TREE], cwd=path, check=True)
    return manifest(path, times=True)


@pytest.fixture
def deleted(root, monkeypatch):
    """With no mount: the tree as it was, a client, and the deletions that were put back in bulk."""
    put_back, seen = BatchRestorer.put_back, []
    monkeypatch.setattr(
        BatchRestorer, "put_back", lambda self, batch: seen.extend(batch) or put_back(self, batch)
    )
    with scratch_directory() as path:
        before = fill(path)
        with served(path) as (client, editing):
            with client.turn():
                editing.remove("top")
            yield path, before, client, editing, seen


@pytest.mark.parametrize("chunked", [False, True])
def test_it_is_exact_and_reports_what_the_ordinary_path_would(deleted, chunked):
    path, before, client, _, seen = deleted
    if chunked:
        client.gc()
    plan = client.undo(dry_run=True, patch=True)
    report = done(client.undo(expect=plan["plan"]))
    assert (report["changes"], report["counts"]) == (plan["changes"], plan["counts"])
    assert manifest(path, times=True) == before
    assert len(seen) > deleted_trees.FEWEST_CHANGES
    done(client.redo())
    assert os.listdir(path) == []
    done(client.restore(1))
    assert manifest(path) == {name: facts[:-1] for name, facts in before.items()}
    assert client.check()["ok"]


def test_a_directory_that_has_taken_the_name_is_filled_the_ordinary_way(deleted):
    path, _, client, editing, seen = deleted
    editing.mkdir("top")
    editing.mkdir("top/5")
    editing.write("top/5/1", 9, 1)
    assert (paths(client.undo(1)["conflicts"]), seen) == (["top/5/1"], [])
    assert os.listdir(path / "top") == ["5"]


def test_a_file_that_cannot_come_back_is_named_and_the_turn_is_not_marked(deleted):
    path, before, client, _, _ = deleted
    (held,) = [each for each in (path.parent / "store/held").iterdir() if each.stat().st_size == 200001]
    held.write_bytes(b"altered")
    report = client.undo()
    assert (report["outcome"], paths(report["failures"])) == ("partial", ["top/1/blocks"])
    assert "top/1/blocks" not in kinds(report)
    assert before.keys() - manifest(path).keys() == {b"top/1/blocks"}
    assert client.show(1)["partly_undone"]
    assert paths(client.undo(1)["failures"]) == ["top/1/blocks"]


@pytest.mark.parametrize("fewest", [1, 10**9], ids=["in batches", "one by one"])
def test_an_agent_brings_back_no_protected_path(root, monkeypatch, fewest):
    monkeypatch.setattr(deleted_trees, "FEWEST_CHANGES", fewest)
    with scratch_directory() as path:
        script = "mkdir -p top/{keys,src}; touch top/{a.pem,keys/k,src/b.pem,src/c}"
        subprocess.run(["bash", "-ec", script], cwd=path, check=True)
        with served(path, protect=("*.pem", "keys/")) as (client, editing):
            editing.remove("top")
            report = client.undo(1, agent="model")
            assert sorted(paths(report["failures"])) == [
                "top/a.pem",
                "top/keys",
                "top/keys/k",
                "top/src/b.pem",
            ]
            assert sorted(manifest(path)) == [b"top", b"top/src", b"top/src/c"]
            done(client.undo(1))
            assert len(manifest(path)) == 7
            assert client.check()["ok"]


@pytest.mark.parametrize("fewest", [1, 10**9], ids=["in batches", "one by one"])
def test_a_package_stays_away_with_its_dependency_tree_until_forced(root, monkeypatch, fewest):
    monkeypatch.setattr(deleted_trees, "FEWEST_CHANGES", fewest)
    with scratch_directory() as path:
        subprocess.run(
            ["bash", "-ec", "mkdir -p node_modules/a; touch node_modules/a/{1,2}"], cwd=path, check=True
        )
        before = manifest(path)
        with served(path) as (client, editing):
            with client.turn():
                editing.remove("node_modules/a")
            editing.mkdir("node_modules/b")
            report = client.undo(1)
            assert (report["outcome"], paths(report["left"])) == ("partial", ["node_modules"])
            assert os.listdir(path / "node_modules") == ["b"]
            done(client.undo(1, force=True))
            assert manifest(path) == before


DIE_IN_A_BATCH = """
import itertools, os, sys
from cowfs import Client
from cowfs.capture.batch_restore import BatchRestorer
create, count = BatchRestorer._create, itertools.count()
BatchRestorer._create = lambda *arguments: os._exit(9) if next(count) == 300 else create(*arguments)
Client(sys.argv[1]).undo()
"""


def test_a_kill_in_a_batch_is_taken_back_and_a_mount_sees_the_next_undo(ws):
    before = fill(ws.path)
    ws.sh("cowfs run -- rm -r top")
    assert subprocess.run([sys.executable, "-c", DIE_IN_A_BATCH, ws.path]).returncode == 9
    assert ws.mount().tree() == {}
    done(ws.client.restore(1))
    assert ws.tree().keys() == before.keys()
    ws.turn("rm -r top")
    done(ws.client.undo())
    assert ws.tree() == {name: facts[:-1] for name, facts in before.items()}
    assert ws.client.check()["ok"]


def test_the_pages_of_a_diff_are_paired_once(deleted, monkeypatch):
    client, pairing = deleted[2], mock.Mock(wraps=file_pairs.of_deltas)
    whole = [file["path"] for file in client.diff(stat=True)["files"]]
    monkeypatch.setattr(file_pairs, "of_deltas", pairing)
    pages = [client.diff(stat=True, offset=offset, limit=100) for offset in range(0, len(whole), 100)]
    assert ([file["path"] for page in pages for file in page["files"]], pairing.call_count) == (whole, 1)
    assert client.diff(1, ["top/2"], stat=True, offset=1, limit=1)["files"][0]["path"] == "top/2/10"
