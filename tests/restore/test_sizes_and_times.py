"""Large files cost what changed, and restored times make builds do the right thing."""

import os
import time

from support.scenes import done, paths, stored_size, texts
from workspaces import manifest

MIB = 1 << 20


def test_small_changes_to_a_large_file_store_little(both):
    both.sh("head -c 24M /dev/urandom >big; truncate -s 2G big; head -c 24M big >$OUT/head")
    both.mount().turn("touch other")
    empty = stored_size(both)
    both.turn("chmod 600 big; mv big moved")
    both.turn("echo x >>moved")
    both.turn("dd if=/dev/zero of=moved bs=4K seek=3000 count=1 conv=notrunc")
    for _ in range(3):
        done(both.client.undo())
    assert stored_size(both) - empty < MIB
    assert (both / "big").stat().st_size == 2 << 30
    both.sh("cmp -n 24M big $OUT/head")


def test_sparse_files_come_back_sparse(ws):
    ws.sh(
        "for f in deleted emptied; do echo a >$f; truncate -s 500M $f; echo b >>$f; truncate -s 1G $f; done"
    )
    ws.mount().turn("rm deleted; : >emptied")
    done(ws.client.undo())
    for name in ("deleted", "emptied"):
        info = (ws.under / name).stat()
        assert (info.st_size, info.st_blocks * 512 < MIB) == (1 << 30, True)
        with open(ws / name, "rb") as file:
            assert (
                os.pread(file.fileno(), 3, 0) + os.pread(file.fileno(), 4, 500 * MIB - 1) == b"a\n\0\0b\n\0"
            )


def test_contents_are_deduplicated_and_compressed(ws):
    ws.sh("head -c 2M /dev/urandom | tee copy{1..7} >copy8; yes | head -c 20M >text")
    before = ws.mount().tree()
    ws.turn("rm *")
    ws.unmount()
    # A deleted file over 8 MiB is kept as it is until `gc`, or until the store reaches its quota.
    assert 20 * MIB < stored_size(ws) < 26 * MIB
    ws.client.gc()
    assert stored_size(ws) < 6 * MIB
    done(ws.client.undo())
    assert ws.tree() == before


def test_ranges_are_never_applied_to_a_file_that_changed_underneath(ws):
    ws.sh("head -c 4M /dev/urandom >big")
    original = (ws / "big").read_bytes()
    ws.mount().turn("echo x 1<>big")
    ws.sh(
        "cd $UNDER; touch -r big $OUT/time; head -c 3M /dev/urandom 1<>big; touch -r $OUT/time big", cwd="/"
    )
    changed = (ws.under / "big").read_bytes()
    assert paths(ws.client.undo()["conflicts"]) == ["big"]
    report = ws.client.undo(force=True)
    outcome = (ws.under / "big").read_bytes()
    assert outcome == original or (outcome == changed and paths(report["failures"]) == ["big"])


def test_ranges_survive_a_gap_in_the_record(ws):
    ws.sh("head -c 4M /dev/urandom >big")
    original = (ws / "big").read_bytes()
    first = ws.mount().turn("echo x 1<>big")
    ws.unmount()
    ws.sh("head -c 3M /dev/urandom 1<>big")
    ws.mount().turn("echo y >>big")
    changed = (ws.under / "big").read_bytes()
    report = ws.client.restore(first)
    outcome = (ws.under / "big").read_bytes()
    assert outcome == original or (changed.startswith(outcome) and report["outcome"] != "done")


def test_rolled_back_files_get_fresh_times_in_their_old_order(ws):
    ws.sh("y=2000; for f in c a b deleted renamed mode; do echo 0 >$f; touch -d $((++y))-01-01 $f; done")
    old = {name: (ws / name).stat().st_mtime_ns for name in texts(ws)}
    ws.mount().turn("echo 1 | tee b c; sed -i s/0/1/ a; rm deleted; mv renamed other; chmod 600 mode")
    started = time.time_ns() - 20_000_000
    done(ws.client.undo())
    new = {name: (ws / name).stat().st_mtime_ns for name in old}
    assert started < new["c"] < new["a"] < new["b"] <= time.time_ns()
    assert all(new[name] == old[name] for name in ("deleted", "renamed", "mode"))


def test_keep_times_is_exact(ws):
    ws.sh("mkdir d e; echo 0 | tee d/f e/f g h; ln -s g l; touch -h -d '1960-01-01 1:2:3.456789012' ?/f ?")
    before = manifest(ws.path, times=True)
    ws.mount().turn("echo 1 >g; touch h d/new; rm -r l e; sed -i s/0/1/ d/f")
    after = ws.tree(times=True)
    done(ws.client.undo(keep_times=True))
    assert ws.tree(times=True) == before
    done(ws.client.redo(keep_times=True))
    assert ws.tree(times=True) == after


def test_make_rebuilds_after_an_undo_only_what_is_stale(ws):
    ws.sh(r"echo old >in; printf 'out: in\n\tcp in out\n' >Makefile; touch -d 2001-01-01 in; make")
    ws.mount().turn("echo new >in; make")
    done(ws.client.undo())
    ws.sh("make --question")
    ws.turn("echo new >in")
    ws.sh("make")
    done(ws.client.undo())
    assert ws.sh("make -s; cat out") == "old"


def test_python_does_not_trust_bytecode_from_the_undone_source(ws):
    ws.sh("echo 'print(1)' >m.py")
    ws.mount().turn("echo 'print(2)' >m.py")
    load = "env -u PYTHONDONTWRITEBYTECODE python3 -c 'import m'"
    assert ws.sh(load) == "2"
    done(ws.client.undo())
    assert ws.sh(load) == "1"
