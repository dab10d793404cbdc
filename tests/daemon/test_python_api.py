"""`cowfs.mount`, `Client.run`, their asyncio forms, and `status --all`."""

import asyncio
import inspect
import os
import subprocess
import threading
from pathlib import Path

import pytest
from workspaces import eventually

import cowfs
from cowfs import aio
from cowfs.locate import find_mount


def paths(ran):
    return [(change["path"], change["kind"]) for change in ran["changes"]]


def test_a_with_block_records_writes_to_the_current_directory_and_unmounts_after_an_error(ws, monkeypatch):
    (ws / "f").write_text("old")
    monkeypatch.chdir(ws.path)
    with pytest.raises(ZeroDivisionError), cowfs.mount(store=ws.out / "store", keep_turns=7) as client:
        status = client.status()
        assert (status["settings"]["keep_turns"], status["store"]) == (7, str(ws.out / "store"))
        with cowfs.mount() as inner, inner.turn():
            Path("f").write_text("new")
        assert client.status()["mounted"]
        client.undo()
        raise ZeroDivisionError
    assert not find_mount(str(ws.path))
    assert not os.path.exists(f"/proc/{status['pid']}")
    assert (os.getcwd(), Path("f").read_text()) == (str(ws.path), "old")


def test_a_bad_setting_or_a_missing_mount_raises(ws):
    with pytest.raises(cowfs.CowfsError, match="turns"), cowfs.mount(ws.path, keep_turns="many"):
        pass
    with pytest.raises(cowfs.CowfsError) as raised:
        ws.client.run(["true"])
    assert raised.value.code == "not_mounted"


def test_run_gives_the_status_and_changes_and_leaves_the_streams_to_the_command(ws):
    (ws / "f").write_text("old")
    with cowfs.mount(ws.path, session="harness") as client, open(ws.out / "log", "wb") as log:
        script = 'echo "$WORD"; echo err >&2; rm f; touch g; exit 125'
        env = {"WORD": "out", "PATH": os.defpath}
        ran = client.run(["sh", "-c", script], label="--one", env=env, stdout=log, stderr=subprocess.STDOUT)
        assert (ran["status"], ran["session"], ran["coverage"]) == (125, "harness", "full")
        assert paths(ran) == [("f", "deleted"), ("g", "added")]
        assert (ws.out / "log").read_text() == "out\nerr\n"
        assert client.log()["turns"][0]["label"] == "--one"

        missing = client.run(["no-such-program"])
        assert missing["status"] == 127 and "no-such-program" in missing["error"]["message"]

        slow = client.run(["sh", "-c", "rm g; sleep 100; true"], timeout=1, undo_on_failure=True)
        assert slow["status"] == 124 and (ws / "g").exists()


def test_asyncio_runs_commands_at_once(ws):
    async def attempt(name, other):
        script = f"touch {name}; until test -e {other}; do sleep 0.05; done"
        async with aio.AsyncClient(cowfs.Client(ws.path)) as client:
            return await client.run(["sh", "-c", script], timeout=60)

    async def main():
        async with aio.mount(ws.path) as client:
            first, second = await asyncio.gather(attempt("a", "b"), attempt("b", "a"))
            assert (paths(first), paths(second)) == ([("a", "added")], [("b", "added")])
            async with client.turn("mine", pid=os.getpid()) as turn:
                (ws / "c").touch()
            await client.undo(turn["id"])
            with pytest.raises(cowfs.CowfsError, match="99"):
                await client.show(99)

    asyncio.run(main())
    assert sorted(os.listdir(ws.path)) == ["a", "b"] and not find_mount(str(ws.path))


def test_asyncio_streams_events_and_a_cancelled_wait_leaves_no_thread(ws):
    client, threads = aio.AsyncClient(ws.mount().client), threading.active_count()

    async def main():
        async with client.events() as events:
            await client.run(["sh", "-c", "echo 1 >f"], label="heard")
            assert (await anext(events))["label"] == "heard"
        async with client.events() as events:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(events), 0.1)
        assert [page async for page in client.stream("cat", {"path": "f", "ref": 1, "after": True})] == [
            b"1\n"
        ]

    asyncio.run(main())
    eventually(lambda: threading.active_count() <= threads)


def test_the_asyncio_client_has_every_method():
    methods = {name for name, _ in inspect.getmembers(cowfs.Client, inspect.isfunction) if name[0] != "_"}
    assert methods - set(dir(aio.AsyncClient)) == {"close"}


def test_status_of_all_workspaces_says_which_need_attention(ws):
    with cowfs.mount(ws.out):
        pass
    ws.mount()
    idle, mounted = ws.json("status", "--all", "--check")["workspaces"]
    assert (idle["path"], idle["state"], idle["healthy"]) == (str(ws.out), "unmounted", True)
    assert (mounted["pid"], mounted["recording"], mounted["problem"]) == (
        ws.client.status()["pid"],
        True,
        None,
    )
    ws.kill_daemon()
    assert ws.json("status", "--all")["workspaces"][1]["problem"] == "no_answer"
    assert "no answer" in ws.cowfs("status", "--all", "--check", status=1).stdout
