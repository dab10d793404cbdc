"""`export` and `import`: a history that follows a copy of its tree."""

import io
import os
import subprocess
import tracemalloc

import pytest
from workspaces import COWFS, manifest

from cowfs import Client, CowfsError
from cowfs.daemon.import_archive import import_history
from cowfs.store.records import Change, Decoder, encode
from cowfs.upkeep.archive import file_format


def copy_of(ws, how="cp -a"):
    ws.sh(f'{how} . "$OUT/copy"')
    return ws.out / "copy"


def exported(ws):
    return ws.cowfs("export", "-", text=False, errors=None).stdout


def imported(data, copy, **options):
    return import_history(io.BytesIO(data), str(copy), None, **options)


def stores(ws):
    return sorted(path.name for path in (ws.root / "state").rglob("*"))


@pytest.fixture
def small(ws):
    ws.sh("mkdir d; echo a >f; echo g >g; echo u >d/untouched")
    ws.cowfs("run", "sh", "-c", "echo b >>f; rm g; ln f h")
    return exported(ws)


def test_a_copy_undoes_and_redoes_every_turn_with_no_conflict(ws):
    ws.sh("""git init -q; mkdir -p d/e; seq 99999 >big; echo a >f; ln f d/twin; echo g >g; ln -s f link
        echo x >$'d/\\xff\\n'; git add f g; git commit -qm one""")
    ws.mount()
    ws.sh("truncate -s 9M sparse")
    states = [manifest(ws.path, skip=[".git"])]
    for script in [
        "echo more >>big; rm g; mv d moved; git commit -qam two",
        "printf X | dd of=big bs=1 seek=300000 conv=notrunc; echo b >>f; chmod 600 f; ln -sf big link",
        "mkdir new; seq 99999 >new/large; rm -r moved/e; echo end >>sparse",
    ]:
        ws.turn(script)
        states.append(manifest(ws.path, skip=[".git"]))
    ws.client.checkpoint("good")
    ws.client.begin("still open")
    ws.sh("echo late >>big")
    assert ws.json("export", "history")["turns"] == 5
    copy = copy_of(ws)
    ws.cowfs("-C", copy, "import", ws / "history")
    (copy / "history").unlink()
    with Client(copy) as client:
        assert client.check()["ok"]
        assert [(turn["id"], turn["coverage"]) for turn in client.log()["turns"]] == [
            (number, "full") for number in (5, 4, 3, 2, 1)
        ]
        for state in reversed(states):
            assert client.undo()["outcome"] == "done"
            assert manifest(copy, skip=[".git"]) == state
        assert ws.sh("git fsck --no-dangling; git log --format=%s", cwd=copy) == "one"
        for _ in range(3):
            assert client.redo()["outcome"] == "done"
        assert manifest(copy, skip=[".git"]) == states[-1]
    assert (ws / "big").read_text().endswith("late\n")


def test_a_restore_in_a_copy_that_another_user_unpacked(ws, small):
    copy = copy_of(ws)
    ws.sh('chown -R 1234:1234 "$OUT/copy"')
    imported(small, copy)
    assert Client(copy).restore(1)["outcome"] == "done"
    assert ws.sh("cat f g; stat -c %u:%g f g", cwd=copy).split() == ["a", "g", "1234:1234", "1234:1234"]


def test_an_edit_underneath_before_the_export_is_still_a_conflict(ws, small):
    ws.sh("printf 'A\\nb\\n' >f")
    data, copy = exported(ws), copy_of(ws)
    imported(data, copy)
    assert Client(copy).undo()["outcome"] == "conflict"


def test_a_tree_that_differs_is_refused_by_name_unless_forced(ws, small):
    before = stores(ws)
    for script, named in [
        ("printf 'A\\nb\\n' >f; touch -r ../../workspace/f f", "f: its contents differ"),
        ("rm -r d", "d: it is missing$"),
        ("mkdir -p z/y", "z: it was not there when the archive was made$"),
        ("chmod +x d/untouched", "d/untouched: its mode is 755"),
        ("cp -p f t; mv t h", "h: its hard links differ"),
    ]:
        ws.sh('rm -rf "$OUT/copy"')
        copy = copy_of(ws)
        ws.sh(script, cwd=copy)
        with pytest.raises(CowfsError, match=named):
            imported(small, copy)
        assert stores(ws) == before
    ws.sh("echo mine >f", cwd=copy)
    assert imported(small, copy, force=True)["mismatches"][0]["path"] == "f"
    assert Client(copy).undo()["outcome"] == "conflict"
    assert (copy / "f").read_text() == "mine\n"


def test_an_archive_that_is_cut_or_damaged_anywhere_changes_nothing(ws, small):
    copy, before = copy_of(ws), stores(ws)
    places = [*range(0, 45, 4), *range(45, len(small), len(small) // 12), len(small) - 1]
    flipped = [small[:at] + bytes([small[at] ^ 1]) + small[at + 1 :] for at in places]
    for data in [*(small[:at] for at in places), *flipped, small + b"\n"]:
        with pytest.raises(CowfsError) as refusal:
            imported(data, copy)
        assert refusal.value.code == "bad_archive"
        assert stores(ws) == before
    imported(small, copy)
    with pytest.raises(CowfsError, match="has a history already"):
        imported(small, copy)


@pytest.mark.parametrize("name", [b"../escaped", b"..", b"/tmp/escaped"])
def test_a_name_that_leads_out_of_the_workspace_is_refused(ws, small, name):
    def redirected(key, value):
        if key[:1] == b"c" and (change := Decoder(Change)(value)).unlinked:
            change.unlinked = (change.unlinked[0], name)
            return key, encode(change)
        return key, value

    frames = list(file_format.frames(io.BytesIO(small)))
    for frame in frames:
        if isinstance(frame, file_format.Entries):
            frame.entries = [redirected(*entry) for entry in frame.entries]
    with pytest.raises(CowfsError, match="lead out of the workspace"):
        imported(b"".join(map(file_format.Encoder().encode, frames)), copy_of(ws))


def test_a_further_root_is_reached_only_if_it_is_named(ws):
    ws.sh("mkdir -p a/w a/lib; echo l >a/lib/l; echo k >a/lib/k", cwd=ws.out)
    ws.sh("cowfs run --also ../lib -- sh -c 'echo m >>../lib/l; rm ../lib/k'", cwd=ws.out / "a/w")
    ws.sh("cowfs -C a/w export ../../history; cp -a a b; mkdir -p c/w", cwd=ws.out)
    named = "cowfs import ../../history --also ../lib >/dev/null; cowfs undo >/dev/null; cat ../lib/*"
    assert ws.sh(named, cwd=ws.out / "b/w").split() == ["k", "l"]
    assert "cannot be undone here" in ws.cowfs("-C", ws.out / "c/w", "import", ws.out / "history").stdout
    assert Client(ws.out / "c/w").undo(force=True)["outcome"] == "partial"
    assert os.listdir(ws.out / "c") == ["w"] and os.listdir(ws.out / "a/lib") == ["l"]


def test_a_failed_export_spares_the_file_and_the_mount(ws, small):
    ws.mount()
    assert "is no archive" in ws.cowfs("export", "f", status=2).stderr
    assert "No space left" in ws.cowfs("export", "/dev/full", status=1).stderr
    assert "unmount" in ws.cowfs("import", "/dev/null", status=1).stderr
    ws.turn("head -c 3M /dev/urandom >r; sync r")
    ws.turn("rm r")
    assert ws.sh("cowfs export - | head -c 5; echo ${PIPESTATUS[0]}") == "cowfs141"
    assert ws.client.undo()["outcome"] == "done"
    assert not [name for name in os.listdir(ws.client.status()["store"]) if name.startswith("export")]


def test_memory_does_not_grow_with_the_archive(ws):
    ws.sh("head -c 128M /dev/urandom >big")
    ws.cowfs("run", "rm", "big")
    copy = copy_of(ws)
    with subprocess.Popen([COWFS, "-C", ws.path, "export", "-"], stdout=subprocess.PIPE) as export:
        tracemalloc.start()
        try:
            import_history(export.stdout, str(copy), None)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert export.returncode == 0 and peak < 32 << 20
    assert Client(copy).undo()["outcome"] == "done" and (copy / "big").stat().st_size == 128 << 20
