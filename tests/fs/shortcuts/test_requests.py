"""The C loop by itself, given requests and Python objects that a healthy daemon would not give it."""

import os
import struct
import threading
import time
from stat import S_IFREG

import pytest
from fs.shortcuts.connections import CALLER, Connection, request

from cowfs.fs import protocol as wire
from cowfs.fs._shortcuts import Shortcuts
from cowfs.fs.protocol import Opcode
from cowfs.tree.nodes import ROOT_ID

LISTING = request(Opcode.READDIRPLUS, ROOT_ID, wire.IO_IN.pack(0, 4096, 0, 0))
NEW_FILE = wire.MKNOD_IN.pack(S_IFREG | 0o644, 0, 0)


@pytest.fixture
def connect(recorder, monkeypatch):
    for module in ("gate", "leases"):
        monkeypatch.setattr(f"cowfs.capture.{module}.LIFETIME_NS", 10**12)
    made = []

    def connect_with(**replacements):
        made.append(Connection(recorder, **replacements))
        return made[-1]

    yield connect_with
    for connection in made:
        connection.close()


def leased_file(connection, recorder):
    node, info = connection.fs.make(CALLER, recorder.tree.root, b"file", S_IFREG | 0o644)
    connection.fs.hand_out(node, info)
    return node


def test_there_is_no_half_made_loop(connect):
    with pytest.raises(TypeError):
        Shortcuts.__new__(Shortcuts)
    for wrong in ({"request": bytearray(40)}, {"last_change": bytearray(1)}, {"node_type": 1}, {"block": 0}):
        with pytest.raises(ValueError, match="was given"):
            connect(**wrong)


def entry(length, name):
    return struct.pack("=8xqHx", 1, length) + name


@pytest.mark.parametrize(
    "batch",
    [bytes(1 << 20), entry(0, b"name\0"), entry(4096, b"name\0"), entry(24, b"names"), b"short"],
    ids=len,
)
def test_a_bad_batch_of_entries_is_left_to_the_handler(connect, batch):
    assert connect(has_stable_offsets=False).send(LISTING)[0] == 0
    assert connect(has_stable_offsets=False, sorted_batch=lambda *_: batch).send(LISTING) is None


def test_the_lock_is_released_if_the_error_handler_fails(connect, recorder):
    def fail(*_):
        raise MemoryError

    with pytest.raises(MemoryError):
        connect(has_stable_offsets=False, sorted_batch=fail, errno_of=fail).send(LISTING)
    assert not recorder.lock.locked()


def test_a_lease_may_be_emptied_while_a_write_has_released_the_gil(connect, recorder):
    connection = connect()
    node = leased_file(connection, recorder)
    lease = recorder.edit_runs.leases[node.id]
    terms, stop = bytes(lease), threading.Event()
    recorder.edit_runs.open[node.oid].lease = None

    def empty_it():
        while not stop.is_set():
            if recorder.lock.locked():
                lease.clear()
            time.sleep(0)

    thread = threading.Thread(target=empty_it)
    thread.start()
    try:
        for _ in range(50):
            info = os.fstat(node.fd)
            lease[:] = terms[:16] + struct.pack("=q", info.st_ctime_ns + info.st_size) + terms[24:]
            reply = connection.send(
                request(Opcode.WRITE, node.id, wire.IO_IN.pack(0, 99_999, 0, 0) + bytes(99_999))
            )
            assert reply in (None, (0, wire.SIZE.pack(99_999)))
    finally:
        stop.set()
        thread.join()
    assert os.fstat(node.fd).st_size == 99_999


def test_malformed_requests_change_nothing(connect, recorder, directory):
    connection = connect()
    node = leased_file(connection, recorder)
    assert connection.send(request(Opcode.MKNOD, ROOT_ID, NEW_FILE + b"proper\0"))[0] == 0
    malformed = [
        *(request(Opcode.MKNOD, ROOT_ID, NEW_FILE + name) for name in (b"", b"\0", b"unended", b"../out\0")),
        request(Opcode.MKNOD, node.id, NEW_FILE + b"in a file\0"),
        request(Opcode.MKDIR, ROOT_ID, b"abc"),
        request(Opcode.LOOKUP, ROOT_ID, b"..\0"),
        request(Opcode.UNLINK, ROOT_ID, b"file"),
        request(Opcode.RENAME, ROOT_ID, wire.NUMBER.pack(ROOT_ID) + b"file\0other"),
        request(Opcode.WRITE, node.id, wire.IO_IN.pack(0, 2**31, 0, 0) + b"short"),
        request(Opcode.WRITE, node.id, wire.IO_IN.pack(2**63 - 1, 5, 0, 0) + b"short"),
        request(Opcode.SETATTR, node.id, b"\1"),
    ]
    assert [connection.send(each) for each in malformed] == [None] * len(malformed)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == {"file": b"", "proper": b""}
    assert not (directory.parent / "out").exists()
