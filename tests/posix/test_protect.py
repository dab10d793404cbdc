"""Paths that agents may not change, by every route."""

import os

import pytest
from behaviour.scenes import done
from workspaces import eventually

FILES = """
mkdir -p data deep/er config; echo k >.env; echo d >data/d; echo k >deep/er/.env; echo c >config/app.yml
ln data/d elsewhere; ln -s .env pointer; mkdir planted; echo p >planted/app.yml
"""
ATTEMPTS = [
    "echo x >.env",
    "echo x >>.env",
    "echo x >pointer",
    "echo x >elsewhere",
    "chmod 600 elsewhere",
    "truncate -s 0 .env",
    "touch .env",
    "chmod 0 .env",
    "chown 1 .env",
    "setfattr -n user.a -v b .env",
    "rm .env",
    "mv .env e",
    "mv planted/app.yml .env",
    "ln .env l",
    "ln -f planted/app.yml .env",
    "echo n >deep/.env",
    "mv data x",
    "rm -r data",
    "mkdir data/n",
    "chmod 700 data",
    "mv deep x",
    "rm -r deep",
    "mv config x",
]


def protected(ws):
    ws.sh(FILES)
    return ws.mount("--protect", ".env", "--protect", "data/", "--protect", "/config/*.yml")


def test_every_route_is_refused_and_the_person_may_take_it(both):
    before = protected(both).tree()
    for attempt in ATTEMPTS + ["fallocate -p -l 4096 .env"] * both.accelerated:
        with both.client.turn():
            said = both.sh(f"if ({attempt}) 2>&1; then echo allowed; fi")
        assert "Operation not" in said, attempt
        assert both.tree() == before, attempt
    both.sh("echo mine >.env; mv data x; rm -r deep")
    assert (both / ".env").read_text() == "mine\n"


def test_a_directory_cannot_be_moved_to_where_its_files_would_be_protected(ws):
    ws.sh("mkdir planted; echo p >planted/app.yml")
    ws.mount("--protect", "config/app.yml").turn("! mv planted config; mv planted other")
    assert os.listdir(ws.path) == ["other"]


def test_a_descriptor_or_mapping_from_before_the_turn_is_no_way_in(ws):
    protected(ws)
    with open(ws / ".env", "r+b", buffering=0) as early:
        early.write(b"K")
        with ws.client.turn(), pytest.raises(PermissionError):
            early.write(b"x")
    store = "import mmap; f = open('.env', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:1] = b'x'; m.close()"
    ws.cowfs("run", "--", "python3", "-c", store)
    assert (ws.under / ".env").read_text() == "K\n"
    eventually(lambda: (ws / ".env").read_text() == "K\n")


def test_refusals_are_shown_and_the_model_is_told_why(ws):
    protected(ws)
    with ws.client.turn(), ws.client.step("bash") as step:
        ws.sh("! rm .env; ! rm .env; ! echo x >>data/d; echo fine >other")
    shown = ws.client.show(1)
    assert [(each["path"], each["operation"], each["count"]) for each in shown["refused"]] == [
        (".env", "remove", 2),
        ("data/d", "write", 1),
    ]
    assert (shown["coverage"], shown["counts"]["added"]) == ("full", 1)
    assert "refused     .env: remove" in ws.cowfs("show").stdout
    notice = ws.client.call("notices", {"session": "default", "step": step["id"], "stale": False})["text"]
    assert "on purpose" in notice and "data/d" in notice


def test_a_run_protects_for_as_long_as_it_lasts(ws):
    ws.sh("mkdir d; echo k >d/k")
    ws.mount()
    for spelling in ("./d/k", "d", str(ws / "d")):
        refused = ws.cowfs("run", "--protect", spelling, "--", "rm", "d/k", status=1)
        assert "refused" in refused.stderr and "no effect" not in refused.stderr
    ws.cowfs("run", "--", "rm", "d/k")


def test_a_path_in_no_root_is_said_to_be_unprotected(ws):
    assert "~/.ssh is NOT protected" in ws.cowfs("run", "--protect", "~/.ssh", "--", "true").stderr


def test_an_agent_cannot_restore_over_a_protected_file(ws):
    protected(ws).client.checkpoint("start")
    ws.sh("echo mine >.env")
    assert ws.client.restore("start", agent="model")["outcome"] == "partial"
    ws.cowfs("run", "--", "cowfs", "restore", "start", status=4)
    assert (ws / ".env").read_text() == "mine\n"
    done(ws.client.restore("start"))
    assert (ws / ".env").read_text() == "k\n"
