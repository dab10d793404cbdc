"""The gate and the store, with no mount: what is derived from the journal, and a kill at the worst moment."""

import os
import threading
from functools import partial

import pytest

from cowfs.capture.deferred import run_with_lock
from cowfs.daemon import opening
from cowfs.history.versions import before
from cowfs.settings import Settings
from cowfs.store.copy import DataFileCopy


class UnmountedScene:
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
def scene(root):
    scene = UnmountedScene(root)
    yield scene
    opening.close_workspace(scene.workspace)


class Killed(BaseException):
    pass


def test_replaying_the_journal_derives_the_same_keys(scene):
    step = scene.step()
    directory, _ = scene.editor.make(step, scene.top, b"d", 0o40755)
    for name in (b"a", b"b", b"c"):
        scene.make(step, name, name, directory)
    step = scene.step()
    scene.editor.rename(step, directory, b"a", directory, b"b")
    scene.editor.rename(step, directory, b"b", directory, b"c", flags=2)
    scene.editor.remove(step, directory, b"c", False)
    scene.workspace.open_turns.end_all()
    scene.store.commit_staged()
    derived = list(scene.store.changes()), list(scene.store.objects()), dict(scene.store.names())
    assert sorted(name for _, name in derived[2]) == [b"b", b"d"]
    scene.kill_and_reopen()
    assert (list(scene.store.changes()), list(scene.store.objects()), dict(scene.store.names())) == derived


@pytest.mark.parametrize("is_killed", [True, False])
@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_link_for_a_rename_that_never_came_leaves_no_trace(scene, monkeypatch, is_killed, is_sealed):
    (scene.path / "old").write_bytes(b"first")
    step = scene.step()
    old, _ = scene.workspace.recorder.tree.lookup(scene.top, b"old")
    scene.editor.write(step, old, 5, b" and more")
    step = scene.step() if is_sealed else step
    scene.make(step, b"new", b"second")

    def fail(*_):
        assert (scene.path / "old").stat().st_nlink == 2
        if is_killed:
            patch.setattr(type(scene.workspace.recorder.gate), "_done", lambda *_: None)
        raise Killed if is_killed else OSError(5, "")

    with monkeypatch.context() as patch, pytest.raises((Killed, OSError)):
        patch.setattr(scene.editor, "_move", fail)
        scene.editor.rename(step, scene.top, b"new", scene.top, b"old")
    if is_killed:
        scene.kill_and_reopen()
    assert ((scene.path / "old").stat().st_nlink, scene.store.held.files) == (1, {})
    with scene.workspace.reading() as reader:
        assert reader.versions.read(before(next(scene.store.changes()))) == b"first"


def test_a_query_reads_on_while_its_file_is_chunked(scene):
    data = os.urandom(200_000)
    (scene.path / "f").write_bytes(data)
    scene.editor.remove(scene.step(), scene.top, b"f", False)
    with scene.workspace.reading() as reader:
        content = reader.versions.content(before(*scene.store.changes()))
        start = reader.versions.block(content, 0)
        assert content.held
        scene.store.chunker.chunk_all(scene.workspace.lock)
        assert not scene.store.held.files
        assert start + b"".join(reader.versions.block(content, n) for n in (1, 2, 3)) == data


def test_changes_go_on_during_a_compaction_and_outlast_it(scene, monkeypatch):
    step = scene.step()
    for number in range(40):
        scene.make(step, b"%d" % number, os.urandom(1 << 20))
    scene.store.tables.flush_journal()
    copying, may_finish, update = threading.Event(), threading.Event(), DataFileCopy.update

    def slowly(copy, writes):
        copying.set()
        may_finish.wait()
        update(copy, writes)

    monkeypatch.setattr(DataFileCopy, "update", slowly)
    monkeypatch.setattr(scene.store.held, "copy_in", lambda *_: False)
    compaction = threading.Thread(target=scene.store.tables.compact)
    compaction.start()
    try:
        assert copying.wait(60)
        step, wanted = scene.step(), [(scene.path / str(number)).read_bytes() for number in range(40)]
        first = scene.store.state.clock
        for number in range(40):
            node, _ = scene.workspace.recorder.tree.lookup(scene.top, b"%d" % number)
            run_with_lock(scene.workspace.lock, partial(scene.editor.set_attributes, step, node, size=0))
        assert compaction.is_alive()
    finally:
        may_finish.set()
        compaction.join()
    scene.kill_and_reopen()
    with scene.workspace.reading() as reader:
        assert [reader.versions.read(before(change)) for change in scene.store.changes(first)] == wanted
