"""A damaged store never gives wrong contents, says what it lost, and stays usable.

COWFS_DAMAGES=500 tries that many random damages.
"""

import os
import random
import shutil
from pathlib import Path

import pytest
from support.scenes import done, paths, refused

from cowfs import CowfsError
from cowfs.store.keys import loss_key
from cowfs.store.records import FORMAT, Loss, encode
from cowfs.store.tables import Tables

DAMAGES = int(os.environ.get("COWFS_DAMAGES", "25"))
PAGE = 4096


def store_of(ws):
    return Path(ws.client.status()["store"])


def flip(path, needle):
    data = bytearray(path.read_bytes())
    assert needle in data
    path.write_bytes(data.replace(needle, bytes([needle[0] ^ 1]) + needle[1:]))


@pytest.fixture
def originals(ws):
    """Three files that turn 1 rewrote, deleted and replaced, with the workspace unmounted."""
    contents = {name: os.urandom(3000) for name in ("rewritten", "deleted", "other")}
    for name, data in contents.items():
        (ws / name).write_bytes(data)
    ws.mount().turn("echo new >rewritten; rm deleted; echo new >t; mv t other")
    ws.unmount()
    return contents


@pytest.mark.parametrize("name", ["rewritten", "deleted"])
@pytest.mark.parametrize("mounted", [True, False])
def test_damaged_contents_are_named_and_never_restored(ws, originals, name, mounted):
    flip(store_of(ws) / "data.mdb", originals[name][100:132])
    if mounted:
        ws.mount()
    left = ws.tree()
    assert paths(ws.json("check", status=1)["problems"]) == [name]
    with refused("unavailable"):
        ws.client.cat(1, name)
    assert paths(ws.json("undo", status=4)["failures"]) == [name]
    assert ws.tree().get(name.encode()) == left.get(name.encode())
    assert all((ws / other).read_bytes() == data for other, data in originals.items() if other != name)


def test_a_damaged_chunk_is_not_reused_for_a_new_pre_image(ws, originals):
    flip(store_of(ws) / "data.mdb", originals["deleted"][100:132])
    (ws / "twin").write_bytes(originals["deleted"])
    ws.mount().turn("rm twin")
    done(ws.client.undo())
    assert (ws / "twin").read_bytes() == originals["deleted"]


def test_a_damaged_record_never_means_that_the_file_did_not_exist(ws, originals):
    # Only the record of that change has the file's ctime, which msgpack stores big-endian.
    flip(store_of(ws) / "data.mdb", (ws / "rewritten").stat().st_ctime_ns.to_bytes(8))
    assert not ws.json("check", status=1)["ok"]
    assert ws.client.show(1)["coverage"] == "partial"
    assert ws.client.undo()["outcome"] == "partial"
    assert (ws / "rewritten").read_text() == "new\n"
    assert (ws / "deleted").read_bytes() == originals["deleted"]


def test_a_damaged_journal_shows_as_partial_coverage(ws):
    first, second = os.urandom(3000), os.urandom(3000)
    (ws / "first").write_bytes(first)
    (ws / "second").write_bytes(second)
    store = store_of(ws.mount())
    ws.client.begin()
    ws.sh("rm first second")
    ws.kill_daemon()
    (journal,) = store.glob("journal.*")
    flip(journal, b"second")
    report = ws.json("undo", status=4)
    assert (report["coverage"], os.listdir(ws.path)) == ("partial", ["first"])
    assert (ws / "first").read_bytes() == first


@pytest.mark.parametrize(("number", "advice"), [(FORMAT + 1, "upgrade cowfs"), (0, "upgrade the store")])
def test_another_format_is_refused_and_left_alone(ws, originals, number, advice):
    store = store_of(ws)
    (store / "format").write_text(f"{number}\n")
    data = (store / "data.mdb").read_bytes()
    for command in ("mount", "undo", "log", "gc"):
        error = ws.json(command, status=1)["error"]
        assert error["code"] == "store_version" and error["hint"].startswith(advice)
    assert (store / "data.mdb").read_bytes() == data


def test_an_edit_whose_file_lost_its_record_and_its_name_is_a_gap(ws):
    ws.sh("echo a >f; echo a >g")
    ws.mount().turn("echo b >f; rm g")
    ws.unmount()
    tables = Tables(str(store_of(ws)))
    lost = dict.fromkeys(key for key, _ in tables.scan(b"n", b"p"))
    tables.commit({**lost, loss_key(): encode(Loss("a page is damaged", b"n", b"p"))})
    tables.close()
    assert ws.client.undo()["outcome"] == "partial"
    assert ws.sh("cat f g") == "b\na"


@pytest.mark.parametrize("table", [b"i", b"n"])
@pytest.mark.parametrize("value", [b"\xff" * 9, b"\x80" + bytes(7), b"\x02"])
def test_an_index_entry_that_holds_no_id_is_reported_and_does_not_stop_an_undo(ws, table, value):
    ws.sh("echo a >f; ln f g")
    ws.mount().turn("echo b >f")
    ws.unmount()
    tables = Tables(str(store_of(ws)))
    keys = [key for key, _ in tables.scan(table, table + b"\xff" * 9)]
    assert keys
    tables.commit(dict.fromkeys(keys, value))
    tables.close()
    assert not ws.client.check()["ok"]
    done(ws.client.undo())
    assert ws.sh("cat f g") == "a\na"


def _damage(data, rng):
    page = rng.randrange(len(data) // PAGE) * PAGE
    match rng.randrange(5):
        case 0:
            data[page : page + PAGE] = bytes(PAGE)
        case 1:
            data[page : page + PAGE] = rng.randbytes(PAGE)
        case 2:
            data[page + rng.randrange(40)] ^= 1 << rng.randrange(8)
        case 3:
            for _ in range(20):
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        case 4:
            del data[max(page, 2 * PAGE) :]


@pytest.mark.timeout(120 + DAMAGES)
def test_after_random_damage_an_undo_is_exact_or_says_that_it_is_not(ws):
    ws.sh("mkdir d; for n in $(seq 60); do seq $n $((n * 9)) >d/$n; done; head -c 20K /dev/urandom >big")
    before = ws.tree()
    ws.mount().turn("rm d/1* big; for n in d/2*; do echo x >$n; done; mv d/3 moved; echo new >new")
    ws.unmount()
    store, after = store_of(ws), ws.tree()
    sound, copy = ws.out / "store", ws.out / "tree"
    shutil.copytree(store, sound)
    shutil.copytree(ws.path, copy)
    noticed = 0
    for seed in range(DAMAGES):
        shutil.rmtree(store)
        shutil.copytree(sound, store)
        ws.sh(f"rm -rf ./*; cp -a {copy}/. .")
        data = bytearray((store / "data.mdb").read_bytes())
        _damage(data, random.Random(seed))
        (store / "data.mdb").write_bytes(data)
        try:
            outcome = ws.client.undo(1, force=True)["outcome"]
        except CowfsError as error:
            assert error.code in ("store_damaged", "unknown_ref"), seed
            outcome = "refused"
        found = ws.tree()
        assert all(found.get(p) in (before.get(p), after.get(p)) for p in {*found, *before, *after}), seed
        assert all(path in found for path in before.keys() & after.keys()), seed
        if found != before:
            noticed += 1
            assert outcome != "done", seed
            assert not ws.client.check()["ok"], seed
    assert 0 < noticed < DAMAGES
    ws.mount().sh("echo 1 >later")
    ws.turn("rm later")
    done(ws.client.undo())
    assert (ws / "later").read_text() == "1\n"
