import dataclasses
import json
import os
from pathlib import Path

import pytest

from cowfs.errors import CowfsError
from cowfs.settings import MAX_CONFIG_SIZE, Settings, config_path, load, state_home

GIB = 1 << 30


@pytest.fixture
def project(root):
    (root / "project").mkdir()
    return str(root / "project")


def configure(text):
    path = Path(config_path())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def refusal(project, **flags):
    with pytest.raises(CowfsError) as caught:
        load(project, flags)
    assert caught.value.code == "bad_setting"
    assert caught.value.hint
    return f"{caught.value.message} / {caught.value.hint}"


def test_defaults(project):
    settings = load(project, {"store": None})
    assert settings == Settings()
    assert (settings.max_store_size, settings.max_file_size, settings.exclude) == (5 * GIB, None, ())
    assert {".env", "*.pem", "*.key"} <= set(settings.secret_patterns)


def test_flags_beat_variables_beat_the_workspace_table_beats_the_top_level(project, monkeypatch):
    configure(f'keep_turns = 1\n[workspace."{project}/"]\nkeep_turns = 2\n')
    assert load("/elsewhere", {}).keep_turns == 1
    assert load(project, {}).keep_turns == 2
    monkeypatch.setenv("COWFS_KEEP_TURNS", "3")
    assert load(project, {"keep_turns": None}).keep_turns == 3
    assert load(project, {"keep_turns": "4"}).keep_turns == 4
    assert load(project, {"keep_turns": "none"}).keep_turns is None


def test_a_workspace_table_is_found_by_tilde_and_symlink(project, root):
    (root / "home").mkdir()
    (root / "home/link").symlink_to(project)
    configure('[workspace."~/link"]\nnotices = false\n')
    assert not load(project, {}).notices


@pytest.mark.parametrize("typed", ["5 GB", "5g", "5GiB", "5Gi", " 5 gb ", "5120M", "5\u00a0G", 5 * GIB])
def test_sizes_as_people_type_them(project, typed):
    assert load(project, {"max_store_size": typed}).max_store_size == 5 * GIB


@pytest.mark.parametrize("typed", ["30d", "30 Days", "720h", 30 * 86400, 30 * 86400.0])
def test_ages_as_people_type_them(project, typed):
    assert load(project, {"keep_age": typed}).keep_age == 30 * 86400


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            ("max_store_size", size)
            for size in ("1,5 GB", "-1G", "5", "5 turns", "lots", "", True, "9" * 5000)
        ],
        *[("keep_age", age) for age in ("30", "0d", "-1d", "3 moons", float("nan"))],
        *[("keep_turns", count) for count in ("0", "-1", "1.5", True, [1])],
        ("guest_uid", 2**32),
        ("notices", "maybe"),
        ("when_full", "panic"),
        ("exclude", [1]),
        ("exclude", "ends in a backslash\\"),
        ("store", ""),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_flag_is_named(project, name, value):
    assert "--" + name.replace("_", "-") in refusal(project, **{name: value})


def test_variables(project, monkeypatch):
    monkeypatch.setenv("COWFS_NO_ACCELERATOR", "1")
    monkeypatch.setenv("COWFS_EXCLUDE", "build/, *.log")
    monkeypatch.setenv("COWFS_ON_RESTORE", "echo a,b\necho c")
    monkeypatch.setenv("COWFS_KEEP_TURNS", "")
    monkeypatch.setenv("COWFS_SESSION", "not a setting")
    expected = Settings(accelerator=False, exclude=("build/", "*.log"), on_restore=("echo a,b", "echo c"))
    assert load(project, {}) == expected
    monkeypatch.setenv("COWFS_KEEP_TURN", "3")
    assert "did you mean COWFS_KEEP_TURNS?" in refusal(project)
    monkeypatch.delenv("COWFS_KEEP_TURN")
    monkeypatch.setenv("COWFS_MAX_FILE_SIZE", "big")
    assert "COWFS_MAX_FILE_SIZE" in refusal(project)


def test_paths_come_back_absolute(project, root, monkeypatch):
    monkeypatch.chdir(root)
    settings = load(project, {"store": "here", "socket": "~/s"})
    assert (settings.store, settings.socket) == (f"{root}/here", f"{root}/home/s")


def test_settings_survive_json_as_flags(project):
    settings = load(project, {"keep_age": "90m", "exclude": ["a,b"], "max_file_size": "1.5k", "guest_uid": 0})
    assert (settings.keep_age, settings.exclude, settings.max_file_size) == (5400, ("a,b",), 1536)
    assert load(project, json.loads(json.dumps(dataclasses.asdict(settings)))) == settings


def test_a_file_from_windows_in_other_spelling(project):
    configure(f'\ufeffKeep-Turns = "7"\r\n[Workspace."{project}"]\r\nWHEN_FULL = "Unrecorded"\r\n')
    assert load(project, {}) == Settings(keep_turns=7, when_full="unrecorded")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "# keep_turn\n\nkeep_turn = 3",
            "line 3: there is no setting 'keep_turn' / did you mean keep_turns?",
        ),
        ('keep_turns = 1\r\n[workspace."/a"]\r\nkeep_turns = "x"\r\n', "line 3: keep_turns cannot be 'x'"),
        ('notices = true\nexclude = [\n  "a",\n  3,\n]\n', "line 2: exclude cannot be"),
        ('exclude = [\n  "a",\n]\nkeep_age = 30\n', "line 4: keep_age cannot be 30 / give an age"),
        ("keep_turns = 1\nkeep-turns = 2\n", "line 2: keep_turns is set twice"),
        ('\n[workspaces."/a"]\n', "line 2: there is no setting 'workspaces' / did you mean workspace?"),
        ("[workspace]\nkeep_turns = 1\n", "line 2: 'keep_turns' is not a workspace's table"),
        ("[workspace.project]\n", "line 1: 'project' is not a workspace's table"),
        ("workspace = 1\n", "line 1: workspace is not a table"),
        ('store = "here"\n', "line 1: 'here' is relative"),
        ("\nmax_store_size = 5 GB\n", "at line 2"),
        (b"\n# caf\xe9\n", "line 2: not UTF-8"),
        ("#" * (MAX_CONFIG_SIZE + 1), "is over 64 KiB"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistake_in_the_file_is_named_with_its_line(project, text, expected):
    path = configure(text)
    message = refusal(project)
    assert str(path) in message
    assert expected in message


def test_a_file_that_the_agent_could_write_or_redirect_is_refused(project, root):
    path = configure("")
    assert "through the workspace" in refusal(str(root / "home"))
    path.unlink()
    path.symlink_to(f"{project}/cowfs.toml")
    Path(project, "cowfs.toml").write_text("")
    assert "through the workspace" in refusal(project)
    Path(project, "cowfs.toml").rename(root / "outside.toml")
    Path(project, "cowfs.toml").symlink_to(root / "outside.toml")
    assert "through the workspace" in refusal(project)
    path.unlink()
    path.symlink_to(root / "outside.toml")
    assert load(project, {}) == Settings()


def test_state_home(root, monkeypatch):
    assert state_home() == os.environ["COWFS_HOME"]
    monkeypatch.delenv("COWFS_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert state_home() == "/state/cowfs"
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert state_home() == f"{root}/home/.local/state/cowfs"
