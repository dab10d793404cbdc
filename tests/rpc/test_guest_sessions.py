"""Containers that share a store run as one user, and each may see only its own session."""

import base64
import json
import os

import pytest
from rpc.wires import code_of
from support.rigs import ALICE, as_user, needs_root, shell

from cowfs.rpc.dispatch import METHODS

pytestmark = needs_root


@pytest.fixture
def start(ws, monkeypatch, connect):
    """Starts a session as `entrypoint` does, after the session `first` has worked and been undone."""
    monkeypatch.setenv("COWFS_SOCKET", str(ws.out / "socket"))
    monkeypatch.setenv("COWFS_GUEST_UID", str(ALICE))
    ws.sh(f"echo 0 >f; chown -R {ALICE} .")

    def start(session):
        ws.cowfs("unmount", status=None)
        ws.mount("--allow-other").client.call("run", {"pid": os.getpid(), "uid": ALICE, "session": session})
        return connect(ALICE)

    first = start("first")
    first.call("checkpoint", name="ANSWER-point")
    assert first.call("begin", session="inner", label="ANSWER label", pid=None)["result"]["id"] == 2
    shell(as_user(ALICE), "echo ANSWER | tee f ANSWER-name", ws.path)
    first.call("end", session="inner")
    assert first.call("undo", ref=2)["result"]["outcome"] == "done"
    assert first.call("redo")["result"]["outcome"] == "done"
    ws.client.undo(2)
    return start


def test_no_method_tells_of_an_earlier_session(ws, start, connect):
    guest = start("second")
    entry = ws.client.quarantine()["entries"][0]["id"]
    for session in ("inner", "first"):
        guest.call("begin", session=session)
    shell(as_user(ALICE), "echo mine >f", ws.path)
    assert "+mine" in guest.call("diff")["result"]["patch"]
    guest.call("end", ref="3")
    ws.crash_daemon()
    ws.client.status()
    guest = connect(ALICE)
    refs = (1, 2, "2.1", "r1", "r3", "..", "1..2", "session:inner", "@1h")
    requests = [
        {},
        {"session": "inner"},
        {"session": "first"},
        {"id": entry},
        {"paths": ["f"]},
        {"path": "f"},
    ]
    requests += [{"ref": ref} for ref in refs]
    extras = {"progress": True, "secrets": True, "patch": True, "dry_run": True, "after": True, "path": "f"}
    for name, method in METHODS.items():
        accepted = {key: value for key, value in extras.items() if key in method.params.__struct_fields__}
        for request in requests:
            reply = guest.call(name, **accepted | request)
            data = base64.b64decode((reply.get("result") or {}).get("data", ""))
            assert "ANSWER" not in json.dumps(reply) and b"ANSWER" not in data, (name, request)
    for tool in ("log", "status"):
        assert "ANSWER" not in guest.call("tool", name=tool)["result"]["text"]
    assert code_of(guest.call("diff", ref=2)) == "forbidden"
    assert code_of(guest.call("checkpoint", name="ANSWER-point", delete=True)) == "forbidden"


def test_a_session_that_is_resumed_sees_its_earlier_work(start):
    guest = start("first")
    assert "+ANSWER" in guest.call("diff", ref=2)["result"]["patch"]
    assert [each["name"] for each in guest.call("log")["result"]["checkpoints"]] == ["ANSWER-point"]
