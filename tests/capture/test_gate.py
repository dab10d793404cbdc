"""The gate, called directly with no mount: what it records before an operation, and what it refuses."""

import errno
import os
from stat import S_IFREG

import pytest

from cowfs.capture.deferred import run_with_lock
from cowfs.capture.intents import EVERYTHING, Intent
from cowfs.daemon import opening
from cowfs.history.versions import before
from cowfs.settings import Settings
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK

ORIGINAL = os.urandom(10 * BLOCK)


class Scene:
    """A workspace with one file, `f`, and an agent's open step."""

    def __init__(self, root, settings):
        self.file = root / "workspace/f"
        self.file.parent.mkdir()
        self.file.write_bytes(ORIGINAL)
        self._directory, self._settings = str(root / "store"), settings
        self._open()
        self.begin_turn()

    def _open(self):
        path = str(self.file.parent)
        self.workspace = opening.open_workspace(
            path, opening.open_directory(path), self._directory, self._settings, lambda: None
        )
        self.recorder, self.store = self.workspace.recorder, self.workspace.store

    def begin_turn(self):
        turns = self.recorder.open_turns
        self.step = turns.begin_step(turns.begin("marked", "", "", os.geteuid()))

    def kill_and_reopen(self):
        self.store.abandon()
        self.recorder.tree.close()
        self._open()

    def admit(self, **fields):
        tree = self.recorder.tree
        node, info = tree.lookup(tree.root, b"f")
        node.lookups = 1  # The kernel holds a reference to any file that it asks to change.
        intent = Intent(S_IFREG, node, info, **fields)
        return run_with_lock(self.recorder.lock, lambda: self.recorder.gate.admit(self.step, intent))

    def write(self, offset):
        with self.admit(destroys=(offset, offset + 1), writes=True), open(self.file, "r+b") as file:
            file.seek(offset)
            file.write(b"x")

    def saved_ranges(self):
        extents = (change.before_blocks for change in self.store.changes())
        return [(extent.first, extent.end) for extent in extents if extent]

    def original(self):
        with self.workspace.reading() as reader:
            return reader.versions.read(before(next(self.store.changes())))


@pytest.fixture
def scene(root, request):
    scene = Scene(root, Settings(**getattr(request, "param", {})))
    yield scene
    opening.close_workspace(scene.workspace)


def test_the_pre_image_survives_a_kill_in_the_middle_of_the_operation(scene):
    scene.admit(destroys=EVERYTHING, writes=True)
    scene.file.write_bytes(b"")
    scene.kill_and_reopen()
    assert scene.original() == ORIGINAL


def test_a_step_saves_only_the_blocks_that_it_overwrites_and_each_once(scene):
    for offset in (5 * BLOCK, 5 * BLOCK + 9, 2 * BLOCK, len(ORIGINAL)):
        scene.write(offset)
    assert scene.saved_ranges() == [(5, 6), (2, 3)]
    assert scene.original() == ORIGINAL


def test_the_next_turn_saves_a_block_again(scene):
    scene.write(0)
    scene.begin_turn()
    scene.write(0)
    assert scene.saved_ranges() == [(0, 1), (0, 1)]


def test_a_block_is_saved_again_after_a_change_underneath_the_mount(scene):
    scene.write(0)
    scene.file.write_bytes(ORIGINAL + b"more")
    scene.write(0)
    assert scene.saved_ranges() == [(0, 1), (0, 1)]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_the_operation_is_refused_if_the_journal_cannot_be_written(scene, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(OSError) as refusal:
        patch.setattr("cowfs.store.journal.Journal.append", fail)
        scene.write(0)
    assert (refusal.value.errno, scene.file.read_bytes(), list(scene.store.changes())) == (code, ORIGINAL, [])


def test_a_failed_unlink_leaves_no_record(scene):
    name = (scene.recorder.tree.root, b"f")
    with pytest.raises(PermissionError), scene.admit(destroys=EVERYTHING, unlinked=name):
        assert scene.saved_ranges() == [(0, 10)]
        raise PermissionError
    assert list(scene.store.changes()) == []


def test_a_failed_write_keeps_its_record_because_part_of_it_may_have_happened(scene):
    with pytest.raises(PermissionError), scene.admit(destroys=(0, 1), writes=True):
        raise PermissionError
    assert scene.saved_ranges() == [(0, 1)]


@pytest.mark.parametrize("scene", [{"protect": ["f"]}], indirect=True)
def test_a_protected_file_is_refused_and_the_step_notes_it(scene):
    with pytest.raises(PermissionError):
        scene.write(0)
    assert [(each.path, each.cause) for each in scene.step.record.refused] == [(b"f", "protected")]
    assert (scene.file.read_bytes(), list(scene.store.changes())) == (ORIGINAL, [])


@pytest.mark.parametrize("scene", [{"exclude": ["f"]}], indirect=True)
def test_an_excluded_file_changes_unrecorded_and_the_step_notes_a_gap(scene):
    scene.write(0)
    assert list(scene.store.changes()) == []
    assert scene.store.step(scene.step.id).gaps[Reason.EXCLUDED].paths == [b"f"]


@pytest.mark.parametrize("scene", [{"max_file_size": BLOCK}], indirect=True)
def test_a_file_over_the_size_limit_is_recorded_without_its_contents(scene):
    scene.write(0)
    (change,) = scene.store.changes()
    assert (change.before_blocks, change.why_unsaved) == (None, Reason.TOO_LARGE)
