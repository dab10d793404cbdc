"""Parsing, errors, help and completion: all that needs no mount."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from workspaces import COWFS

from cowfs import __version__
from cowfs.cli.command_table import COMMANDS
from cowfs.cli.options import SETTINGS
from cowfs.cli.output.phrases import shell_word
from cowfs.settings import Settings


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["udno"], "udno"),
        (["undo", "--count", "0"], "--count"),
        (["undo", "3", "--steps", "1"], "only one"),
        (["undo", "--patch"], "--dry-run"),
        (["undo", ""], "empty"),
        (["undo", "--forc"], "--forc"),
        (["log", "-n", "many"], "many"),
        (["cat", "last"], "PATH"),
        (["status", "extra"], "extra"),
        (["begin", "--pid", "x"], "--pid"),
        (["end", "--label", "x"], "--label"),
        (["quarantine", "empty"], "quarantine empty"),
        (["completion", "csh"], "csh"),
        (["run"], "CMD"),
        (["entrypoint"], "CMD"),
        (["undo", "--session", "--dry-run"], "--session needs a value"),
        (["log", "--steps=2"], "--steps"),
        (["--force", "undo"], "--force"),
        (["undo", "-C", ""], "empty"),
    ],
)
def test_a_usage_error_names_its_cause_in_json(ws, words, named):
    error = json.loads(ws.cowfs(*words, "--json", status=2).stdout)["error"]
    assert error["code"] == "usage"
    assert named in error["message"]
    assert error["hint"]


def test_an_error_for_a_person_goes_to_stderr_with_a_hint_for_the_same_workspace(ws):
    done = ws.cowfs("begin", status=1)
    assert done.stdout == ""
    assert done.stderr.startswith(f"error: cowfs is not mounted over {ws.path}\n")
    assert f"`cowfs -C {ws.path} mount`" in done.stderr


def test_a_missing_directory_is_named(ws):
    assert "nowhere: no such directory" in ws.cowfs("mount", "nowhere", status=1).stderr
    assert "nowhere: no such directory" in ws.cowfs("-C", "nowhere", "run", "true", status=125).stderr


def test_a_hook_never_exits_with_2(ws):
    assert "-C needs a value" in ws.cowfs("hook", "-C", status=1).stderr


def test_version_and_help(ws):
    assert ws.cowfs("--version").stdout == f"cowfs {__version__}\n"
    assert ws.json("--version") == {"version": __version__}
    overview = ws.cowfs("--help").stdout
    assert [name for name in COMMANDS if f"\n  {name} " not in overview] == []
    assert "--skip-conflicts" in ws.cowfs("help", "undo").stdout


def test_every_setting_has_a_flag():
    assert {option.name for option in SETTINGS} | {"store"} == set(Settings.__dataclass_fields__)


def test_the_manual_names_every_command_and_flag():
    docs = Path(__file__).parents[2] / "docs"
    # The flags of `install` and `ui` are described on the pages of those features.
    manual = "".join((docs / page).read_text() for page in ("cli.md", "agents.md", "dsh.md", "ui.md"))
    flags = {o.flag for command in COMMANDS.values() for o in command.options if o not in SETTINGS}
    flags -= {"--call"}  # It is hidden, and only our own plugins use it.
    assert [word for word in [*COMMANDS, *flags] if not re.search(f"[` ]{word}[` ]", manual)] == []


@pytest.mark.parametrize("command", ["begin", "step", "end"])
def test_marking_imports_nothing_heavy(ws, command):
    code = "import sys; before = set(sys.modules); from cowfs.cli import main; "
    code += f"main(['-C', '{ws.path}', '{command}', '--session=s', '--json']); "
    code += "print(*set(sys.modules) - before, file=sys.stderr)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.split()
    assert "cowfs.protocol.connection" in imported
    assert not {"click", "typing", "socket", "cowfs.client", "cowfs.protocol.api"} & set(imported)


def test_a_word_in_a_hint_survives_the_shell():
    for word in ["plain", "a b", "it's", "$(false)", "a\nb'\\", "\x1b[2J", os.fsdecode(b"\xff"), "报告"]:
        assert shell_word(word).isprintable()
        assert subprocess.check_output(["bash", "-c", f"printf %s {shell_word(word)}"]) == os.fsencode(word)


def completions(shell, line):
    words = line.split(" ")
    array = " ".join(map(shell_word, words))
    script = {
        "bash": f"source <(cowfs completion bash); COMP_WORDS=({array}); COMP_CWORD={len(words) - 1}; "
        '_cowfs_completion cowfs; printf "%s\\n" "${COMPREPLY[@]}"',
        "zsh": "compdef() { :; }; _describe() { print -l -- ${${(P)3}%%:*}; }; "
        f"source <(cowfs completion zsh); words=({array}); CURRENT={len(words)}; _cowfs_completion; true",
        "fish": f"cowfs completion fish | source; complete -C {shell_word(line)} | cut -f1",
    }[shell]
    return sorted(subprocess.check_output([shell, "-c", script], text=True, cwd=os.environ["HOME"]).split())


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(ws, shell):
    assert completions(shell, "cowfs re") == ["redo", "restart", "restore"]
    assert completions(shell, "cowfs -C undo mount --no-acc") == ["--no-accelerator"]
    assert completions(shell, "cowfs quarantine pu") == ["purge"]
    assert completions(shell, "cowfs quarantine restore 3 --ke") == ["--keep-times"]


def test_a_full_disk_on_stdout_is_an_error_without_a_traceback(root):
    with open("/dev/full", "w") as full:
        done = subprocess.run([COWFS, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: No space left on device\n")
