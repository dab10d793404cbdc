"""The gate and the store, with no mount: what is derived from the journal, and a kill at the worst moment."""

import os
import threading
from functools import partial

import pytest

from cowfs.capture.deferred import run_with_lock
from cowfs.daemon import opening
from cowfs.history.versions import before
from cowfs.settings import Settings
from cowfs.store.copy import Copy


class PlanContext:
    def __init__(self, root):
        self.path, self._store = root / "workspace", str(root / "store")
        self.path.mkdir()
        self.open()

    def open(self):
        path = str(self.path)
        self.workspace = opening.open_workspace(
            path, opening.open_directory(path), self._store, Settings(), lambda: None
        )
        recorder = self.workspace.recorder
        self.store, self.editor, self.top = recorder.store, recorder.editor, recorder.tree.root

    def step(self):
        open_turns = self.workspace.open_turns
        return open_turns.begin_step(open_turns.begin("marked", "", "", 0))

    def make(self, step, name, data, parent=None):
        node, _ = self.editor.make(step, parent or self.top, name, 0o100644)
        run_with_lock(self.workspace.lock, lambda: self.editor.write(step, node, 0, data))

    def kill_and_reopen(self):
        self.store.abandon()
        self.workspace.recorder.tree.close()
        self.open()


@pytest.fixture
def bench(root):
    bench = PlanContext(root)
    yield bench
    opening.close_workspace(bench.workspace)


class Killed(BaseException):
    pass


def test_replaying_the_journal_derives_the_same_keys(bench):
    step = bench.step()
    directory, _ = bench.editor.make(step, bench.top, b"d", 0o40755)
    for name in (b"a", b"b", b"c"):
        bench.make(step, name, name, directory)
    step = bench.step()
    bench.editor.rename(step, directory, b"a", directory, b"b")
    bench.editor.rename(step, directory, b"b", directory, b"c", flags=2)
    bench.editor.remove(step, directory, b"c", False)
    bench.workspace.open_turns.end_all()
    bench.store.commit_staged()
    derived = list(bench.store.changes()), list(bench.store.objects()), dict(bench.store.names())
    assert sorted(name for _, name in derived[2]) == [b"b", b"d"]
    bench.kill_and_reopen()
    assert (list(bench.store.changes()), list(bench.store.objects()), dict(bench.store.names())) == derived


@pytest.mark.parametrize("is_killed", [True, False])
@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_link_for_a_rename_that_never_came_leaves_no_trace(bench, monkeypatch, is_killed, is_sealed):
    (bench.path / "old").write_bytes(b"first")
    step = bench.step()
    old, _ = bench.workspace.recorder.tree.lookup(bench.top, b"old")
    bench.editor.write(step, old, 5, b" and more")
    step = bench.step() if is_sealed else step
    bench.make(step, b"new", b"second")

    def fail(*_):
        assert (bench.path / "old").stat().st_nlink == 2
        if is_killed:
            patch.setattr(type(bench.workspace.recorder.gate), "_done", lambda *_: None)
        raise Killed if is_killed else OSError(5, "")

    with monkeypatch.context() as patch, pytest.raises((Killed, OSError)):
        patch.setattr(bench.editor, "_move", fail)
        bench.editor.rename(step, bench.top, b"new", bench.top, b"old")
    if is_killed:
        bench.kill_and_reopen()
    assert ((bench.path / "old").stat().st_nlink, bench.store.held.files) == (1, {})
    with bench.workspace.reading() as reader:
        assert reader.versions.read(before(next(bench.store.changes()))) == b"first"


def test_a_query_reads_on_while_its_file_is_folded(bench):
    data = os.urandom(200_000)
    (bench.path / "f").write_bytes(data)
    bench.editor.remove(bench.step(), bench.top, b"f", False)
    with bench.workspace.reading() as reader:
        content = reader.versions.content(before(*bench.store.changes()))
        start = reader.versions.block(content, 0)
        assert content.held
        bench.store.chunker.chunk_all(bench.workspace.lock)
        assert not bench.store.held.files
        assert start + b"".join(reader.versions.block(content, n) for n in (1, 2, 3)) == data


def test_changes_go_on_during_a_compaction_and_outlast_it(bench, monkeypatch):
    step = bench.step()
    for number in range(40):
        bench.make(step, b"%d" % number, os.urandom(1 << 20))
    bench.store.tables.flush_journal()
    copying, may_finish, update = threading.Event(), threading.Event(), Copy.update

    def slowly(copy, writes):
        copying.set()
        may_finish.wait()
        update(copy, writes)

    monkeypatch.setattr(Copy, "update", slowly)
    monkeypatch.setattr(bench.store.held, "copy_in", lambda *_: False)
    compaction = threading.Thread(target=bench.store.tables.compact)
    compaction.start()
    try:
        assert copying.wait(60)
        step, wanted = bench.step(), [(bench.path / str(number)).read_bytes() for number in range(40)]
        first = bench.store.state.clock
        for number in range(40):
            node, _ = bench.workspace.recorder.tree.lookup(bench.top, b"%d" % number)
            run_with_lock(bench.workspace.lock, partial(bench.editor.set_attributes, step, node, size=0))
        assert compaction.is_alive()
    finally:
        may_finish.set()
        compaction.join()
    bench.kill_and_reopen()
    with bench.workspace.reading() as reader:
        assert [reader.versions.read(before(change)) for change in bench.store.changes(first)] == wanted
