"""Who may call, and what a guest may do."""

import base64
import json
import os
import stat

import pytest
from rpc.wires import code_of
from support.rigs import ALICE, BOB, as_user, needs_root, shell

pytestmark = needs_root


@pytest.fixture
def shared(ws, monkeypatch):
    """Alice is the guest. Turn 1 and the checkpoint `roots` are root's."""
    monkeypatch.setenv("COWFS_SOCKET", str(ws.out / "socket"))
    monkeypatch.setenv("COWFS_GUEST_UID", str(ALICE))
    ws.sh(f"""chmod 777 .; echo SECRET >secret; echo SECRET >gone; echo SECRET >SECRET-name; chmod 600 *
        echo 1 >mine; chown {ALICE} mine""")
    ws.mount("--allow-other").client.checkpoint("roots")
    ws.turn("rm gone SECRET-name", label="SECRET label")
    return ws


def alices_turn(workspace, wire, script):
    turn = wire.call("begin", session="alice")["result"]["id"]
    shell(as_user(ALICE), script, workspace.path)
    assert wire.call("end", session="alice")["result"]["id"] == turn
    return turn


def test_credentials_are_checked_even_where_the_mode_lets_a_peer_in(shared, connect):
    assert stat.S_IMODE((shared.out / "socket").stat().st_mode) == 0o600
    with pytest.raises(PermissionError):
        connect(BOB)
    os.chmod(shared.out / "socket", 0o666)
    bob = connect(BOB)
    assert code_of(bob.call("undo")) == "forbidden"
    assert bob.receive() is None
    assert not (shared / "gone").exists()


def test_a_guest_marks_sees_and_undoes_its_own(shared, connect):
    alice = connect(ALICE)
    turn = alices_turn(shared, alice, "echo 2 >mine; touch new")
    assert [each["id"] for each in alice.call("log")["result"]["turns"]] == [turn]
    assert base64.b64decode(alice.call("cat", ref=turn, path="mine")["result"]["data"]) == b"1\n"
    assert alice.call("undo")["result"]["outcome"] == "done"
    assert alice.call("undo")["result"]["outcome"] == "nothing"
    assert shared.sh("cat mine; ls") == "1\nmine\nsecret"
    assert alice.call("redo")["result"]["outcome"] == "done"
    assert (shared / "new").stat().st_uid == ALICE


def test_a_guest_is_refused_all_else_and_learns_nothing(shared, connect):
    alice, listening = connect(ALICE), connect(ALICE)
    listening.call("events")
    assert alice.call("checkpoint", name="hers")["result"]
    turn = alices_turn(shared, alice, "rm -f secret")
    shared.turn("echo SECRET >SECRET-later; chmod 600 SECRET-later", label="SECRET label")
    shared.client.undo()
    entry = shared.client.quarantine()["entries"][0]["id"]
    shared.client.call("begin", {"session": "roots", "label": "SECRET label"})
    before = shared.tree()
    for method, params in [
        *((method, {}) for method in ("gc", "check", "unmount", "quarantine.purge")),
        *(
            (method, {"ref": ref})
            for method in ("show", "diff", "undo", "restore")
            for ref in (1, "1.1", "r1")
        ),
        *((method, {"session": "roots"}) for method in ("begin", "step", "end")),
        *((method, {"id": entry}) for method in ("quarantine.cat", "quarantine.restore")),
        ("undo", {"refs": [turn, 1]}),
        ("undo", {"ref": turn, "force": True}),
        ("restore", {"ref": "roots"}),
        ("restore", {"ref": "hers"}),
        ("diff", {"ref": "hers"}),
        ("cat", {"ref": 1, "path": "gone"}),
        ("cat", {"ref": turn, "path": "secret"}),
        ("cat", {"ref": "hers", "path": "secret"}),
        ("checkpoint", {"name": "roots", "delete": True}),
        ("checkpoint", {"name": "roots"}),
        ("begin", {"pid": os.getppid()}),
        ("run", {"pid": os.getppid(), "uid": 0}),
    ]:
        assert code_of(alice.call(method, **params)) == "forbidden", (method, params)
    for method, params in [
        *((method, {}) for method in ("status", "log", "quarantine.list", "redo")),
        ("stale", {"session": "default"}),
        ("diff", {"ref": turn, "secrets": True}),
        ("undo", {"ref": turn, "dry_run": True, "patch": True, "secrets": True}),
        ("undo", {"ref": turn}),
    ]:
        assert "SECRET" not in json.dumps(alice.call(method, **params)), (method, params)
    assert shared.tree() == before
    shared.cowfs("unmount")
    events = list(iter(listening.receive, None))
    assert events
    assert "SECRET" not in json.dumps(events)


def test_a_guests_turn_does_not_claim_what_root_writes(shared, connect):
    alice = connect(ALICE)
    alice.call("begin", session="alice")
    shared.sh("echo root >secret")
    alice.call("end", session="alice")
    assert alice.call("undo")["result"]["outcome"] == "nothing"
    assert (shared / "secret").read_text() == "root\n"
