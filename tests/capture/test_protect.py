"""Paths that agents may not change, by every route."""

import os

import pytest
from restore.model.unmounted import scratch_directory, served
from support.scenes import done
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
    ws.mount("--protect", "config/app.yml").turn("! mv planted config || exit 1; mv planted other")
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
        ws.sh("! rm .env || exit 1; ! rm .env || exit 1; ! echo x >>data/d || exit 1; echo fine >other")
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


def is_refused(ws, flag, script, cwd=""):
    before = ws.tree()
    said = ws.cowfs("-C", ws / cwd, "run", "--protect", flag, "--", "bash", "-ec", script, status=None)
    return "Operation not permitted" in said.stderr and ws.tree() == before


def test_a_path_is_taken_from_the_current_directory(ws):
    ws.sh("mkdir -p pkg/data data; echo k | tee pkg/data/f data/f")
    ws.mount()
    for flag in ("./data", "data/f", "data/*", "../pkg/data/", "."):
        assert is_refused(ws, flag, "echo x >data/f", "pkg"), flag
    assert not is_refused(ws, "./data", "echo x >../data/f", "pkg")


def test_a_name_is_protected_whatever_it_holds(ws):
    names = ["app/[id]/page.tsx", "app/[user-id]/page.tsx", "#notes#", "back\\slash", "caf\udce9"]
    for name in names:
        (ws / name).parent.mkdir(parents=True, exist_ok=True)
        (ws / name).write_text("keep")
    ws.mount()
    for name in names:
        assert is_refused(ws, name, f"echo x >'{name}'"), ascii(name)
    assert is_refused(ws, "./page.tsx", "rm page.tsx", "app/[id]")
    assert ws.client.status()["open_turns"] == []
    ws.unmount()
    ws.mount("--protect", names[-1]).turn("if rm caf*; then exit 1; fi")


def test_what_a_protected_symlink_leads_to_is_protected(both):
    both.sh(
        """mkdir config deep store; echo k | tee config/{env,key} store/row
        ln -s config/env middle; ln -s middle .env; ln -s ../config/key deep/a.pem; ln -s store data"""
    )
    both.mount()
    assert is_refused(both, "*.pem", "touch -c absent; echo x >deep/a.pem")
    for script in ("echo x >.env", "echo x >config/env", "rm middle", "mv config other"):
        assert is_refused(both, ".env", script), script
    assert is_refused(both, "data/", "rm store/row")
    assert not is_refused(both, ".env", "echo x >config/key")


def test_a_symlink_that_is_first_seen_in_the_turn_is_followed(ws):
    ws.sh("mkdir deep; echo k >key; ln -s ../key deep/a.pem")
    ws.mount("--protect", "*.pem").turn("touch first; if echo x >deep/a.pem; then exit 1; fi")
    assert (ws / "key").read_text() == "k\n"


def test_what_lies_outside_is_said_to_be_unprotected(ws):
    ws.sh("echo k >$OUT/key; ln -s $OUT/key link")
    for flag in ("link", "../out/key", ws.out / "key"):
        assert "NOT protected" in ws.cowfs("run", "--protect", flag, "--", "true").stderr


def test_the_search_for_a_hard_link_leaves_the_lock_free(root, monkeypatch):
    with scratch_directory() as path:
        (path / "key.pem").write_text("k")
        os.link(path / "key.pem", path / "other")
        with served(path, protect=("*.pem",)) as (client, editing):
            lock, scandir, was_locked = editing._recorder.lock, os.scandir, []
            with monkeypatch.context() as patch, client.turn(), pytest.raises(PermissionError):
                patch.setattr(os, "scandir", lambda fd: was_locked.append(lock.locked()) or scandir(fd))
                editing.append("other", 1, 1)
        assert was_locked == [False]


def test_an_agent_cannot_restore_a_protected_file_by_its_hard_link(ws):
    ws.sh("echo k >key.pem; ln key.pem other")
    ws.mount("--protect", "*.pem").sh("chmod 600 other")
    ws.unmount()
    report = ws.mount("--protect", "*.pem").client.undo(1, ["other"], agent="model")
    assert (report["outcome"], (ws / "key.pem").stat().st_mode & 0o777) == ("partial", 0o600)
