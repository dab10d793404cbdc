"""The limits in docs/protocol.md, on both sides of each."""

import json
import os
import socket

import pytest
from rpc.wires import code_of, request
from workspaces import eventually, read_each

from cowfs import CowfsError

MIB = 1 << 20


def test_size_nesting_and_batches(ws, connect):
    ws.mount()
    wire = connect()
    whoami = json.dumps(request("whoami")).encode()
    assert code_of(wire.ask(whoami.ljust(MIB))) is None
    for depth, code in ((14, "usage"), (15, "too_large"), (400_000, "too_large")):
        nested = b'{"id":1,"method":"log","params":{"n":%b}}' % (b"[" * depth + b"]" * depth)
        assert code_of(wire.ask(nested)) == code
    assert code_of(wire.call("begin", label='[{\\"' * 100)) is None
    batch = [request("whoami", number) for number in range(33)]
    assert [reply["id"] for reply in wire.ask(batch[:32])] == list(range(32))
    assert code_of(wire.ask(batch)) == "too_large"
    wire.socket.sendall(whoami.ljust(MIB + 1))  # with no end of line to wait for
    assert code_of(wire.receive()) == "too_large"
    assert wire.receive() is None
    with pytest.raises(CowfsError, match="longer than"):
        ws.client.begin("x" * 20 * MIB)
    assert ws.client.status()["mounted"]


def test_lines_as_people_and_other_clients_send_them(ws, connect):
    ws.mount()
    wire = connect()
    for line in (b'\xef\xbb\xbf{"id":1,"method":"whoami"}', b'\r\n {"id":1,"method":"whoami","params":[]}\r'):
        assert "result" in wire.ask(line)
    for line, number in {
        b"status": -32700,
        b'{"id":1e999,"method":"whoami"}': -32700,
        b'{"id":NaN,"method":"whoami"}': -32700,
        b'{"id":1,"method":"\xff"}': -32700,
        b"[]": -32600,
        b'{"id":1}': -32600,
        b'{"id":1,"method":"nonsense"}': -32601,
        b'{"id":1,"method":"undo","params":[7]}': -32602,
        b'{"id":1,"method":"undo","params":0}': -32602,
        b'{"id":1,"method":"undo","params":{"dryrun":true}}': -32602,
    }.items():
        error = wire.ask(line)["error"]
        assert (error["code"], bool(error["data"]["hint"])) == (number, True), line
    wire.send({"method": "begin", "params": {"label": "a notification"}})
    wire.socket.sendall(json.dumps(request("status", "last")).encode())
    wire.socket.shutdown(socket.SHUT_WR)
    reply = wire.receive()
    assert (reply["id"], reply["result"]["open_turns"][0]["label"]) == ("last", "a notification")
    assert wire.receive() is None


def test_connections_are_limited_and_given_back(ws, connect):
    descriptors = f"/proc/{ws.mount().client.status()['pid']}/fd"
    before = len(os.listdir(descriptors))
    wires = [connect() for _ in range(63)]  # `ws.client` has one
    assert [code_of(wire.call("whoami")) for wire in wires] == [None] * 63
    assert code_of(connect().receive()) == "too_large"
    assert "64 connections" in ws.cowfs("status", status=1).stderr
    for number, wire in enumerate(wires):
        wire.send(request("events" if number % 2 else "status"))
        wire.close()
    eventually(lambda: len(os.listdir(descriptors)) <= before)
    assert code_of(connect().call("status")) is None


def test_a_client_that_stops_reading_blocks_no_one(ws, connect):
    (ws / "f").write_bytes(os.urandom(4 * MIB))
    ws.mount().turn("rm f")
    deaf, subscriber, mute, busy = (connect() for _ in range(4))
    for _ in range(5):
        deaf.send(request("cat", ref=1, path="f"))
    mute.socket.sendall(b'{"id":')
    assert subscriber.call("events")["result"] == {}
    for _ in range(25):
        replies = busy.ask([request("begin", label="x" * 1000)] * 32)
    assert ws.client.undo(1)["outcome"] == "done"
    assert replies[-1]["result"]["id"] == 801
    heard = len(list(iter(subscriber.receive, None)))
    assert 0 < heard < 1600


@pytest.mark.slow
def test_a_client_that_stops_reading_is_cut_off(ws, connect):
    (ws / "f").write_bytes(os.urandom(4 * MIB))
    ws.mount().turn("rm f")
    descriptors = f"/proc/{ws.client.status()['pid']}/fd"

    def sockets():
        return sum(target.startswith("socket:") for target in read_each(descriptors, os.readlink).values())

    before, deaf = sockets(), connect()
    deaf.call("whoami")
    deaf.send(request("cat", ref=1, path="f"))
    assert sockets() == before + 1
    eventually(lambda: sockets() == before, 60)
