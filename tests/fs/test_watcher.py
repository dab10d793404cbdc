"""What the watcher invalidates and reports after changes to the real directory. Nothing is mounted."""

import errno
import mmap
import os
import threading
import time
from pathlib import Path
from stat import S_IFREG

import pytest
from workspaces import eventually

from cowfs.capture.deferred import run_with_lock
from cowfs.fs.cache.watcher import Watcher
from cowfs.fs.passthrough import LONG_SECONDS, Passthrough
from cowfs.linux import libc

CALLER = (os.geteuid(), os.getegid(), threading.get_native_id())


class FakeKernel:
    """Looks names up as the kernel would, and collects the invalidations and the reported changes."""

    def __init__(self, recorder):
        self.lock, self.root = recorder.lock, recorder.tree.root
        self.stale, self.changes = {}, []
        self.watcher = Watcher(recorder, self)
        self.watcher.on_outside_changes = self.changes.extend
        self.fs = Passthrough(recorder, self.watcher)

    def soon(self, stale):
        for node_id, names in stale.items():
            self.stale.setdefault(node_id, set()).update(names)

    def look_up(self, name):
        """Returns the node, and for how many seconds it may be cached."""
        with self.lock:
            found = self.fs.lookup(CALLER, self.root, name)
            return found[0], self.fs.hand_out(*found)

    def round(self):
        self.stale.clear()
        self.changes.clear()
        self.watcher.catch_up()
        return [(change.event, change.name) for change in self.changes]


@pytest.fixture
def directory(directory):
    (directory / "file").write_text("old")
    (directory / "sub").mkdir()
    time.sleep(0.02)  # Before Linux 6.13, a ctime changes only with the clock's tick.
    return directory


@pytest.fixture
def kernel(recorder):
    return FakeKernel(recorder)


def test_a_write_invalidates_that_file_alone(kernel, directory):
    node, _ = kernel.look_up(b"file")
    kernel.look_up(b"sub")
    (directory / "file").write_text("new")
    assert kernel.round() == [("modified", b"file")]
    assert kernel.stale == {node.id: set()}
    assert kernel.round() == []
    assert kernel.stale == {}


def test_a_new_name_invalidates_the_cached_miss(kernel, directory):
    sub, _ = kernel.look_up(b"sub")
    (directory / "sub/new").touch()
    assert kernel.round() == [("created", b"new")]
    assert kernel.stale[sub.id] == {b"new"}


def test_a_rename_invalidates_both_names(kernel, directory):
    node, _ = kernel.look_up(b"file")
    (directory / "file").rename(directory / "moved")
    assert kernel.round() == [("deleted", b"file"), ("created", b"moved")]
    assert [change.node for change in kernel.changes] == [node, node]
    assert kernel.stale[kernel.root.id] == {b"file", b"moved"}


def test_a_directory_that_the_kernel_never_looked_up_is_not_watched(kernel, directory):
    (directory / "sub/new").touch()
    assert kernel.round() == []
    assert kernel.stale == {}


def test_our_own_changes_invalidate_nothing(kernel, directory):
    def create():
        node, info = kernel.fs.make(CALLER, kernel.root, b"ours", S_IFREG | 0o644)
        kernel.fs.hand_out(node, info)
        return node

    node = run_with_lock(kernel.lock, create)
    run_with_lock(kernel.lock, lambda: kernel.fs.write(CALLER, node, 0, b"data", False, False))
    assert (directory / "ours").read_text() == "data"
    assert kernel.round() == []
    assert kernel.stale == {}


def test_a_write_through_a_hard_link_outside_the_workspace_is_seen(kernel, directory, root):
    os.link(directory / "file", root / "outside")
    node, _ = kernel.look_up(b"file")
    kernel.round()
    (root / "outside").write_text("longer")
    kernel.round()
    assert node.id in kernel.stale


def test_the_scan_finds_a_store_into_a_mapping(kernel, directory):
    with open(directory / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        node, _ = kernel.look_up(b"file")
        kernel.round()
        assert kernel.stale == {}
        memory[:3] = b"new"
        eventually(lambda: kernel.round() == [] and node.id in kernel.stale)


def test_a_name_made_after_the_event_queue_overflowed_is_invalidated(kernel, directory):
    sub, _ = kernel.look_up(b"sub")
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
        # inotify merges identical events in a row, so two names take turns.
        os.utime(directory / "file")
        os.utime(directory / "sub")
    (directory / "sub/late").touch()
    eventually(lambda: ("created", b"late") not in kernel.round() and b"late" in kernel.stale.get(sub.id, ()))


def test_past_the_watch_limit_nothing_is_cached_until_a_watch_is_free(kernel, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "")

    with monkeypatch.context() as patch:
        patch.setattr(libc, "inotify_add_watch", refuse)
        sub, seconds = kernel.look_up(b"sub")
        kernel.round()
    assert seconds == 0
    assert sub.id in kernel.stale
    assert "max_user_watches" in kernel.watcher.why_gaps
    eventually(lambda: kernel.round() == [] and not kernel.watcher.has_gaps)
    assert kernel.look_up(b"sub") == (sub, LONG_SECONDS)
