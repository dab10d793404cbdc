"""A copy of a secret file is secret, and the template that a secret file was copied from is not."""

import json

import pytest

from cowfs import CowfsError


def secret_paths(ws, ref=None):
    return {each["path"] for each in ws.client.diff(ref)["files"] if each.get("secret")}


@pytest.mark.parametrize(
    "script",
    [
        "cp .env backup.txt",
        "cp -p .env a; mv a backup.txt",
        "cat .env >backup.txt; rm .env",
        "cp .env backup.txt; echo MAIL=other >.env",
        "cp .env backup.txt; sed -i s/quince/other/ .env",
        "mv .env a; cp a backup.txt",
        "cp deep/down/site.key backup.txt",
        "touch backup.txt; echo NEW=quince >new.env; sleep 0.02; cp new.env backup.txt",
    ],
)
def test_a_copy_of_a_secret_file_is_not_shown(ws, script):
    ws.sh("echo MAIL=quince >.env; mkdir -p deep/down; echo key-quince >deep/down/site.key")
    ws.mount().turn(f"{script}; echo MAIL=public >same-size.txt")
    assert "backup.txt" in secret_paths(ws)
    for result in map(json.dumps, (ws.client.diff(hunks=True), ws.client.undo(dry_run=True, patch=True))):
        assert "public" in result and "quince" not in result
    with pytest.raises(CowfsError, match="secret"):
        ws.client.blame("backup.txt")
    assert "quince" in ws.client.diff(paths=["backup.txt"], secrets=True)["patch"]


def test_a_copy_is_left_out_of_a_commit_and_stays_secret_when_edited(ws):
    ws.sh("git init -q; git commit -q --allow-empty -m start; echo MAIL=quince >.env")
    turn = ws.mount().turn("cp .env backup.txt; echo plain >notes")
    ws.cowfs("commit", turn, "-m", "Notes", status=None)
    assert ws.sh("git ls-files") == "notes"
    ws.turn("echo more >>backup.txt; rm .env")
    ws.turn("sed -i '$a again' backup.txt")
    ws.unmount()
    assert secret_paths(ws) == {"backup.txt"}


def test_a_copy_stays_secret_after_its_turn_has_expired(ws):
    ws.sh("echo MAIL=quince >.env")
    ws.mount("--keep-turns", "1").turn("cp .env backup.txt")
    ws.turn("echo more >>backup.txt")
    ws.client.gc()
    assert len(ws.client.log()["turns"]) == 1
    assert secret_paths(ws) == {"backup.txt"}


@pytest.mark.parametrize("template_is_new", [False, True])
def test_a_template_is_not_hidden_by_the_secret_file_made_from_it(ws, template_is_new):
    write = "echo MAIL=example >.env.example"
    ws.sh(":" if template_is_new else write)
    ws.mount().turn(f"{write if template_is_new else ':'}; cp .env.example .env; cp .env.example sample.txt")
    assert secret_paths(ws) == {".env"}
    ws.turn("sed -i s/none/none/ .env.example")
    ws.turn("echo PORT=1 >>.env.example")
    assert "+PORT=1" in ws.client.diff()["patch"]
    assert secret_paths(ws, 1) == {".env"}


def test_a_file_is_not_secret_once_the_copy_over_it_is_undone(ws):
    ws.sh("echo MAIL=quince >.env; echo introduction >README")
    ws.mount().turn("cp .env README")
    assert secret_paths(ws) == {"README"}
    ws.client.undo()
    ws.turn("echo more >>README")
    assert secret_paths(ws) == set() and secret_paths(ws, 1) == {"README"}
