"""A purge erases what was chosen and nothing else, and names whatever still has those bytes."""

import os

import pytest
from restore.model.unmounted import scratch_directory, served
from support.scenes import done, entry, stored_bytes, texts

from cowfs.upkeep import chunking, gc


def test_files_that_stay_held_on_a_full_disk_are_still_erased_and_named(root, monkeypatch):
    monkeypatch.setattr(chunking, "chunk_everything", lambda workspace: None)
    monkeypatch.setattr(gc, "give_back_disk", lambda workspace: None)
    with scratch_directory() as path, served(path) as (client, editing):
        with client.turn():
            editing.write("a", 4096, 1)
            editing.write("b", 4096, 1)
        done(client.undo())
        first, twin = (each["id"] for each in client.quarantine()["entries"])
        assert len(os.listdir(path.parent / "store/held")) == 2
        assert twin in [each["ref"] for each in client.purge([first])["holders"]]
        assert client.purge(all=True)["holders"] == []


def test_entries_with_the_same_bytes_stay_and_are_named(ws):
    ws.mount().turn("head -c 200k /dev/urandom | tee a b >$OUT/copy; echo tail >>b")
    done(ws.client.undo())
    twin = entry(ws, "b")
    purged = ws.client.purge([entry(ws, "a")])
    assert (purged["purged"], purged["still_held"]) == (1, ["a"])
    assert twin in [each["ref"] for each in purged["holders"]]
    assert ws.client.quarantine_cat(twin) == (ws.out / "copy").read_bytes() + b"tail\n"


@pytest.mark.parametrize(
    "script", ["echo 1 >f", "echo 1 >>f", "echo 1 | dd of=f bs=1 seek=500000 conv=notrunc"]
)
@pytest.mark.parametrize("size", [10, 600_000])
def test_a_turn_that_was_redone_can_be_undone_after_a_purge(ws, script, size):
    (ws / "f").write_bytes(original := os.urandom(size))
    ws.mount().turn(script)
    done(ws.client.undo())
    done(ws.client.redo())
    assert ws.client.purge(all=True)["purged"] == 2
    done(ws.client.undo())
    assert (ws / "f").read_bytes() == original


def test_what_was_appended_goes_and_what_it_was_appended_to_stays(ws):
    (ws.out / "secret").write_bytes(secret := os.urandom(3000))
    ws.sh("echo 0 >f")
    ws.mount().client.checkpoint("good")
    ws.turn("cat $OUT/secret >>f")
    done(ws.client.undo())
    purged = ws.client.purge(all=True)
    assert (purged["purged"], purged["still_held"]) == (1, [])
    assert secret[1000:1032] not in stored_bytes(ws)
    assert ws.client.cat("good", "f") == b"0\n"


def test_a_turn_that_was_left_in_part_keeps_only_what_is_left_of_it(ws):
    (ws.out / "secret").write_bytes(secret := os.urandom(3000))
    ws.sh("echo 0 >f")
    ws.mount().turn("echo 1 >f; cp $OUT/secret .")
    ws.sh("echo mine >>f")
    ws.client.undo(skip_conflicts=True)
    ws.client.purge(all=True)
    assert secret[1000:1032] not in stored_bytes(ws)
    done(ws.client.undo(force=True))
    assert texts(ws) == {"f": "0"}


def test_the_checkpoint_that_holds_an_entry_is_named_with_the_way_to_release_it(ws):
    ws.mount().turn("echo one >f")
    ws.client.checkpoint("good")
    done(ws.client.undo())
    assert ws.client.purge(all=True)["kept"] == [
        {"id": entry(ws, "f"), "path": "f", "checkpoint": "good", "fork": ""}
    ]
    assert "checkpoint --delete good" in ws.cowfs("quarantine", "purge", "--all").stdout
    ws.cowfs("checkpoint", "--delete", "good")
    assert ws.client.purge(all=True)["purged"] == 1


def test_what_a_person_made_is_not_filed_under_an_agent(ws):
    ws.sh("echo 0 | tee edited underneath restored")
    ws.mount().cowfs("run", "--session", "agent", "--", "sh", "-c", "echo 1 | tee edited underneath restored")
    ws.sh("echo mine >edited; echo mine too >$UNDER/underneath")
    ws.client.undo(force=True)
    done(ws.client.undo("r1", ["restored"]))
    entries = ws.client.quarantine()["entries"]
    assert [(each["path"], each["session"], each["turns"]) for each in entries] == [
        ("restored", "", ["r1"]),
        ("edited", "", ["1"]),
        ("restored", "agent", ["1"]),
        ("underneath", "", ["1"]),
    ]
    assert ws.client.purge(session="agent")["purged"] == 1
    assert ws.client.quarantine_cat(entry(ws, "edited")) == b"mine\n"
