"""Credentials reach no model, and a secret file stays one under another name."""

import json

import pytest

from cowfs import CowfsError

TOKEN = "ghp_" + "4eC39HqLyjWDarjtT1zdp7dc"


def tool(ws, name, **arguments):
    return ws.client.call("tool", {"name": name, "arguments": arguments})["text"]


def test_the_model_sees_code_but_no_credential_in_it(ws):
    ws.sh("git init -q; git commit -q --allow-empty -m start")
    (ws.out / "app.py").write_text(f'token = fetch(user)\nclient = Client("{TOKEN}")\nPASSWORD = "quince"\n')
    ws.mount().turn(
        f"""cp $OUT/app.py .; echo 'db_password: quince' >deploy.yml; echo MAIL_HOST=example >.env.example
        echo plain >.pgpass; touch {TOKEN}; git commit -q --allow-empty -m 'Use password=quince'"""
    )
    diff = tool(ws, "diff")
    assert "+token = fetch(user)\n" in diff and "+MAIL_HOST=example\n" in diff and "+plain" not in diff
    for text in (
        diff,
        tool(ws, "blame", path="app.py"),
        tool(ws, "blame", path="deploy.yml"),
        tool(ws, "show"),
    ):
        assert "***" in text and "quince" not in text and TOKEN not in text
    assert ws.client.show()["git"][0]["commits"][0]["subject"] == "Use password=***"
    assert 'PASSWORD = "quince"' in ws.client.diff()["patch"]  # A person's patch must still apply.


@pytest.mark.parametrize(
    ("move", "path"),
    [
        ("mv .env a; mv a b", "b"),
        ("ln .env b", "b"),
        ("mv .env b; sed -i s/x/x/ b", "b"),
        ("mv .env b; mv b c; cat c >b; rm c", "b"),
        ("mv .kube k", "k/config"),
    ],
)
def test_a_secret_stays_one_under_another_name(ws, move, path):
    ws.sh("mkdir .kube; echo quince | tee .env .kube/config")
    ws.mount().turn(move)
    assert ws.client.versions(path)["secret"]
    ws.turn(f"sed -i '$a more' {path}; echo visible >other")
    results = [ws.client.diff(hunks=True), ws.client.log(patch=True), tool(ws, "diff")]
    results += [ws.client.undo(dry_run=True, patch=True)]
    for result in map(json.dumps, results):
        assert "visible" in result and "quince" not in result
    assert [each["path"] for each in ws.client.show()["changes"] if each.get("secret")] == [path]
    with pytest.raises(CowfsError, match="secret"):
        ws.client.blame(path)
    assert "quince" in ws.client.diff(secrets=True)["patch"]
    ws.client.undo()
    assert {each["path"]: each["secret"] for each in ws.client.quarantine()["entries"]} == {
        path: True,
        "other": False,
    }


def test_an_undone_rename_makes_no_secret(ws):
    ws.sh("echo 1 >main.py")
    ws.mount().turn("mv main.py main.key")
    ws.client.undo()
    ws.turn("echo 2 >>main.py")
    assert "+2" in ws.client.diff()["patch"]


def test_a_label_that_mentions_a_secret_file_loses_its_values(ws):
    ws.sh("echo MAIL=quince >.env")
    events = ws.mount().client.events()
    ws.cowfs("run", "--", "sed", "-i", "s/quince/medlar/", ".env")
    ws.turn("echo MAIL=damson >.env", "In .env, swap medlar for damson.")
    assert next(events)["label"] == "sed -i s/***/***/ .env"
    ws.unmount()
    assert [turn["label"] for turn in ws.client.log()["turns"]] == [
        "In .env, swap *** for ***.",
        "sed -i s/***/***/ .env",
    ]
    assert "damson" in ws.client.show(secrets=True)["label"]


def test_events_and_an_open_turn_show_no_value_that_log_will_mask(ws):
    ws.sh("echo MAIL=medlar >.env")
    events = ws.mount().client.events()
    with ws.client.turn("In .env, swap medlar for damson."):
        shown = [ws.client.status(), ws.client.log()]
        ws.sh("echo MAIL=damson >.env")
    while (event := next(events))["event"] != "end":
        shown.append(event)
    shown.append(event)
    assert all("In .env, *** *** for ***" in json.dumps(each) for each in (*shown[:3], event))
    assert "medlar" not in json.dumps(shown) and "damson" not in json.dumps(shown)
    assert ws.client.show(1)["label"] == "In .env, swap *** for ***."


def test_erasing_a_secret_file_unmasks_no_label(ws):
    ws.sh("echo MAIL=quince >.env")
    ws.mount().turn("rm .env", "Delete .env now that quince has leaked")
    ws.cowfs("erase", ".env", "--yes")
    assert ws.client.show(1)["label"] == "Delete .env now *** *** has ***"


def test_a_secret_outlasts_the_record_of_its_rename(ws):
    ws.sh("echo quince >.env")
    ws.mount("--keep-turns", "1").turn("mv .env b; sed -i s/x/x/ b")
    ws.turn("echo more >>b")
    ws.client.gc()
    assert len(ws.client.log()["turns"]) == 1
    assert [file.get("secret") for file in ws.client.diff()["files"]] == [True]
