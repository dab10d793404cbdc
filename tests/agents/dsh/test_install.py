import json
import shutil

import pytest
from agents.dsh.harness import PINS
from workspaces import manifest

from cowfs.agents import installed
from cowfs.agents.install import health
from cowfs.cli import main

MINE = {
    "name": "dsh-profile-web",
    "dependencies": {"thème": "1.0.0"},
    "dsh": {"profile": {"bundles": ["@deepseek-ai/dsh-base", "thème"]}},
}


@pytest.fixture
def profiles(ws, monkeypatch):
    """Two profiles as DSH leaves them, and no `dsh` on PATH."""
    monkeypatch.setenv("DSH_HOME", str(ws.out))
    monkeypatch.setenv("PATH", str(ws.out))
    for name in ("web", "mine"):
        (ws.out / "profiles" / name / "node_modules").mkdir(parents=True)
        text = json.dumps(MINE, indent=2, ensure_ascii=False) + "\n"
        (ws.out / "profiles" / name / "package.json").write_text(text)
    yield ws.out / "profiles"
    monkeypatch.undo()


def outcomes(ws, *arguments):
    return {each["profile"]: each["outcome"] for each in ws.json(*arguments)["profiles"]}


def test_install_is_idempotent_and_uninstall_leaves_no_trace(ws, profiles):
    before = manifest(profiles)
    assert outcomes(ws, "install dsh", "--dry-run") == {"mine": "installed", "web": "installed"}
    assert manifest(profiles) == before

    assert outcomes(ws, "install dsh", "--profile", "web") == {"web": "installed"}
    assert outcomes(ws, "install dsh") == {"mine": "installed", "web": "unchanged"}
    settings = json.loads((profiles / "web/package.json").read_text())
    assert settings["dsh"]["profile"]["bundles"] == ["@deepseek-ai/dsh-base", "thème", "dsh-cowfs"]
    assert (profiles / "web/node_modules/dsh-cowfs/index.js").resolve().is_relative_to(profiles)

    assert "would remove" in ws.cowfs("uninstall", "dsh", "--dry-run").stdout
    assert outcomes(ws, "uninstall dsh")["web"] == "removed"
    assert manifest(profiles) == before


def test_install_again_replaces_an_older_bundle(ws, profiles):
    ws.cowfs("install", "dsh")
    fresh = manifest(profiles)
    (profiles / "web/dsh-cowfs/index.js").write_text("old")
    (profiles / "web/dsh-cowfs/dropped.js").write_text("old")
    (profiles / "mine/node_modules/dsh-cowfs").unlink()
    assert outcomes(ws, "install dsh") == {"mine": "updated", "web": "updated"}
    assert manifest(profiles) == fresh


def test_a_manifest_with_a_bom_and_crlf_is_read(ws, profiles):
    path = profiles / "web/package.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    ws.cowfs("install", "dsh")
    assert path.read_bytes() == (profiles / "mine/package.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("package.json", '{"dsh": ', "is not valid JSON"),
        ("package.json", "[]", "dsh.profile.bundles"),
        ("dsh-cowfs/notes.txt", "mine", "was not written by cowfs"),
        ("dsh-cowfs/src/notes.txt", "mine", "was not written by cowfs"),
    ],
)
def test_one_bad_profile_stops_every_change(ws, profiles, name, text, cause):
    (profiles / "web" / name).parent.mkdir(parents=True, exist_ok=True)
    (profiles / "web" / name).write_text(text)
    before = manifest(profiles)
    for action in ("install", "uninstall"):
        assert cause in ws.cowfs(action, "dsh", status=1).stderr
    assert manifest(profiles) == before


def test_a_missing_profile_is_explained(ws, profiles):
    assert "it has: mine, web" in ws.cowfs("install", "dsh", "--profile", "wbe", status=1).stderr
    assert "start DSH once" in ws.cowfs("install", "dsh", "--profile", "headless", status=1).stderr
    assert "not a profile's name" in ws.cowfs("install", "dsh", "--profile", "../web", status=2).stderr


def test_install_names_the_version_that_the_tests_run(ws, profiles):
    pinned = json.loads(PINS.read_text())["dependencies"]["@deepseek-ai/dsh"]
    assert f"run with DSH {pinned}." in ws.cowfs("install", "dsh").stdout
    assert ws.json("install dsh")["tested_with"] == pinned


def test_doctor_follows_the_plugin_from_unheard_to_heard_to_gone(ws, profiles):
    def found():
        return next((each for each in health.check("/") if each.name == "dsh"), None)

    assert found() is None
    main(["install", "dsh", "--profile", "web"])
    assert "never been heard" in found().detail
    installed.note("dsh", "heard")
    assert not found().fix

    for name, text, detail in [
        ("dsh-cowfs/index.js", "old", "out of date"),
        ("package.json", json.dumps(MINE), "no longer loads it"),
        ("package.json", "{", "is not valid JSON"),
    ]:
        good = (profiles / "web" / name).read_text()
        (profiles / "web" / name).write_text(text)
        assert detail in found().detail and found().fix == "cowfs install dsh"
        (profiles / "web" / name).write_text(good)

    installed.remove("dsh", None)
    assert "from an older cowfs" in found().detail
    installed.add("dsh", None)
    shutil.rmtree(profiles / "web")
    assert "no profile" in found().detail
