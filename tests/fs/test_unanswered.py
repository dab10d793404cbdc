"""Finding the requests that a killed daemon had read, and telling whether it had applied them."""

import os
import struct
import threading
from stat import S_IFREG

import pytest

from cowfs.capture.deferred import run_with_lock
from cowfs.fs import protocol as wire
from cowfs.fs.cache.invalidate import Invalidator
from cowfs.fs.cache.watcher import Watcher
from cowfs.fs.handlers import Handlers
from cowfs.fs.handover import unanswered
from cowfs.fs.passthrough import Passthrough
from cowfs.fs.protocol import Opcode
from cowfs.linux import libc
from cowfs.tree.nodes import ROOT_ID

CALLER = (os.geteuid(), os.getegid(), threading.get_native_id())


def request(opcode, node_id, body, unique=2):
    header = struct.pack("=IIQQIII4x", wire.IN_HEADER.size + len(body), opcode, unique, node_id, *CALLER)
    return unanswered.parse(header + body)


def write(node_id, offset, data, open_flags=os.O_APPEND, flags=0):
    return request(Opcode.WRITE, node_id, wire.IO_IN.pack(offset, len(data), flags, open_flags) + data)


class Daemon:
    """Applies requests to a workspace with the files `a` and `b` and the directory `d`."""

    def __init__(self, recorder):
        self._lock = recorder.lock
        self._fs = Passthrough(recorder, Watcher(recorder, Invalidator()))
        self._outcomes = unanswered.RequestOutcomes(self._fs, recorder.tree)
        with self._lock:
            node, info = self._fs.lookup(CALLER, recorder.tree.root, b"a")
            self._fs.hand_out(node, info)
        self.a = node.id

    def apply(self, each):
        handler = Handlers(self._fs).by_opcode[each.opcode]
        return run_with_lock(self._lock, lambda: handler(each.caller, each.node_id, each.body))

    def outcome(self, each):
        return run_with_lock(self._lock, lambda: self._outcomes.outcome(each))


@pytest.fixture
def daemon(recorder, directory):
    (directory / "a").write_text("aaa")
    (directory / "b").write_text("bbb")
    (directory / "d").mkdir()
    os.setxattr(directory / "a", "user.old", b"1")
    return Daemon(recorder)


CREATIONS = {
    "mknod": lambda a: request(Opcode.MKNOD, ROOT_ID, wire.MKNOD_IN.pack(S_IFREG | 0o644, 0, 0) + b"new\0"),
    "mkdir": lambda a: request(Opcode.MKDIR, ROOT_ID, wire.MKDIR_IN.pack(0o755, 0) + b"new\0"),
    "symlink": lambda a: request(Opcode.SYMLINK, ROOT_ID, b"new\0target\0"),
    "link": lambda a: request(Opcode.LINK, ROOT_ID, wire.NUMBER.pack(a) + b"new\0"),
}
OTHER_CHANGES = {
    "unlink": lambda a: request(Opcode.UNLINK, ROOT_ID, b"b\0"),
    "rmdir": lambda a: request(Opcode.RMDIR, ROOT_ID, b"d\0"),
    "rename over a file": lambda a: request(Opcode.RENAME, ROOT_ID, wire.NUMBER.pack(ROOT_ID) + b"a\0b\0"),
    "exchange": lambda a: request(
        Opcode.RENAME2, ROOT_ID, wire.RENAME2_IN.pack(ROOT_ID, libc.RENAME_EXCHANGE) + b"a\0b\0"
    ),
    "append": lambda a: write(a, 3, b"aaa"),
    "setxattr": lambda a: request(Opcode.SETXATTR, a, wire.XATTR_IN.pack(1, 0) + b"user.old\0" + b"2"),
    "removexattr": lambda a: request(Opcode.REMOVEXATTR, a, b"user.old\0"),
}


@pytest.mark.parametrize("kind", CREATIONS)
def test_an_applied_creation_is_answered_with_the_new_file(daemon, directory, kind):
    each = CREATIONS[kind](daemon.a)
    assert daemon.outcome(each) is None
    daemon.apply(each)
    _, info = daemon.outcome(each)
    assert info.st_ino == (directory / "new").lstat().st_ino


@pytest.mark.parametrize("kind", CREATIONS)
def test_another_file_of_that_name_is_not_taken_for_the_creation(daemon, directory, kind):
    (directory / "new").write_text("made underneath")
    assert daemon.outcome(CREATIONS[kind](daemon.a)) is None


@pytest.mark.parametrize("kind", OTHER_CHANGES)
def test_an_applied_change_gets_the_reply_that_was_lost(daemon, kind):
    each = OTHER_CHANGES[kind](daemon.a)
    assert daemon.outcome(each) is None
    reply = daemon.apply(each)
    assert reply is not None
    assert daemon.outcome(each) == reply


def test_a_partly_written_append_is_completed_in_place(daemon, recorder, directory):
    with open(directory / "a", "a") as file:
        file.write("12")
    successor = Daemon(recorder)  # Like a takeover, this looks the file up and finds that it has grown.
    each = write(daemon.a, 3, b"12345")
    assert successor.outcome(each) is None
    successor.apply(each)
    assert (directory / "a").read_text() == "aaa12345"


@pytest.fixture
def find(monkeypatch):
    """Copies messages as a daemon does, and finds them again. The kernel awaits every request but 6."""
    monkeypatch.setattr(unanswered, "_is_awaited", lambda device, unique: unique != 6)

    def find(messages, top=ROOT_ID):
        copies = [unanswered.copy(message, top) for message in messages]
        try:
            assert {unanswered.top_of_copy(os.readlink(f"/proc/self/fd/{fd}")) for fd in copies} == {top}
            return unanswered.find(-1, copies, top)
        finally:
            for fd in copies:
                os.close(fd)

    return find


def test_each_whole_request_that_is_awaited_is_found_once_and_in_order(find):
    messages = [request(Opcode.UNLINK, ROOT_ID, b"a\0", unique).message for unique in (8, 4, 6, 8, 10)]
    cut_short = messages.pop()[:-1]
    assert [each.unique for each in find([*messages, cut_short, b""])] == [4, 8]


def test_node_1_of_an_extra_mount_becomes_its_top_directory(find):
    rename = request(Opcode.RENAME, ROOT_ID, wire.NUMBER.pack(ROOT_ID) + b"a\0b\0")
    assert list(unanswered.names(find([rename.message], top=77))) == [(77, b"a"), (77, b"b")]


def test_write_back_is_not_attributed_to_the_thread_that_flushed_it(find):
    [found] = find([write(5, 0, b"page", 0, wire.WRITE_CACHE).message])
    assert found.caller == (*CALLER[:2], 0)
