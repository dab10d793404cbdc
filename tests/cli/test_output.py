"""What the commands print, and their exit codes, on a real mount."""

import base64
import json
import re
import shutil
import subprocess

import pytest
from cli.terminals import Terminal
from workspaces import COWFS, manifest

from cowfs.cli import main
from cowfs.cli.output import patches


def on_a_terminal(ws, *words, **variables):
    with Terminal(COWFS, *words, cwd=ws.path, **variables) as terminal:
        return terminal.rest()


def pasted(ws, output, pattern):
    """Runs the hinted command that matches `pattern`, from outside the workspace."""
    command = next(command for command in re.findall("`(cowfs .*?)`", output) if re.search(pattern, command))
    return ws.sh(command, cwd="/")


def test_marking_and_the_timeline(ws):
    ws.mount()
    assert ws.json("begin", "--label", "--json")["label"] == "--json"
    assert ws.cowfs("step", "--label=edit").stdout.startswith("Began step 1.")
    ws.sh("touch a")
    assert ws.cowfs("end").stdout == "Ended turn 1.\n"
    assert ws.cowfs("end").stdout == "No turn was open.\n"
    ws.cowfs("checkpoint", "good")
    ws.turn("touch b", "second")
    ws.cowfs("undo")
    lines = ws.cowfs("log", "--steps").stdout.splitlines()
    assert [line.split()[0] for line in lines if not line.startswith(" ")] == ["r1", "2", "*", "1"]
    assert any(re.search(r"\+1 ~0 -0 .* second \[undone\]", line) for line in lines)
    assert any(line.endswith("edit") for line in lines)
    ws.cowfs("redo")
    assert ws.cowfs("restore", "good").stdout.startswith("Restored to checkpoint good: 1 removed.")
    ws.cowfs("checkpoint", "--delete", "good")
    assert ws.json("log")["checkpoints"] == []


def test_a_person_gets_short_lists_and_json_gets_everything(ws):
    ws.mount().turn("mkdir node_modules; touch f{1..50} node_modules/m{1..30}")
    shown = ws.cowfs("show").stdout
    assert "and 30 more" in shown
    assert "node_modules/m" not in shown
    assert "Coverage: full" in shown
    assert "node_modules/m30" in ws.cowfs("show", "--all").stdout
    assert len(ws.json("show")["changes"]) == len(ws.json("undo", "--dry-run")["changes"]) == 81
    assert len(ws.cowfs("undo").stdout.splitlines()) < 30


def test_a_piped_diff_is_whole_and_exact(ws, monkeypatch, capsysbinary):
    ws.sh("mkdir node_modules; seq 9 | tee a b node_modules/c; printf 'caf\\xe9\\r\\n' >latin")
    copy = shutil.copytree(ws.path, ws.out / "copy")
    ws.mount().turn("sed -i 1d a node_modules/c; mv b $'\\xff'; printf '\\xe9\\e' >>latin; printf '\\0' >bin")
    monkeypatch.setattr(patches, "FILES_PER_PAGE", 2)
    assert main(["-C", str(ws.path), "diff"]) == 0
    patch = capsysbinary.readouterr().out
    subprocess.run(["git", "apply"], input=patch, cwd=copy, check=True)
    assert manifest(copy) == ws.tree()

    assert main(["diff", "--json", "-C", str(ws.path)]) == 0
    assert json.loads(capsysbinary.readouterr().out)["patch"].encode("utf-8", "surrogateescape") == patch
    assert re.search(r" a +\| 1 -\n", ws.cowfs("diff", "--stat").stdout)

    plan = ws.cowfs("undo", "--dry-run", "--patch", text=False, errors=None).stdout
    subprocess.run(["git", "apply"], input=plan, cwd=copy, check=True)
    ws.cowfs("undo")
    assert manifest(copy) == ws.tree()


def test_secrets_stay_out_of_a_diff_until_asked_for(ws):
    ws.mount().turn("echo hunter2 >.env")
    done = ws.cowfs("diff")
    assert "hunter2" not in done.stdout
    assert ".env" in done.stderr
    assert "--secrets" in done.stderr
    assert "+hunter2" in ws.cowfs("diff", "--secrets").stdout


def test_names_labels_and_contents_cannot_drive_the_terminal(ws):
    name = "\x1b]0;x\x07\nname"
    (ws / name).write_text("old \x1b]0;x\x07\n")
    ws.mount().turn("for f in *; do printf 'new \\e]0;x\\a\\n' >\"$f\"; done", label="\x1b]0;x\x07")
    commands = ["log"], ["show"], ["diff"], ["diff", "--stat"], ["cat", "1", name], ["undo"], ["quarantine"]
    for words in (*commands, ["show", name]):
        printed = on_a_terminal(ws, *words)
        assert "\\x1b]0;x\\x07" in printed, words
        assert "\x1b]" not in printed, words


def test_a_terminal_gets_colour_and_the_pager(ws):
    ws.mount().turn("echo new >f")
    assert "paged:\x1b[32m+new" in on_a_terminal(ws, "diff", PAGER="sed s/^/paged:/")
    assert "\x1b" not in on_a_terminal(ws, "diff", NO_COLOR="1")
    assert "\x1b" not in ws.cowfs("show").stdout


def test_a_terminal_is_told_of_gits_refs(ws):
    ws.sh("git init -q; git commit -qm first --allow-empty; git branch feat")
    ws.mount().turn("git branch -D feat")
    assert "branch feat: deleted" in on_a_terminal(ws, "undo")


def test_cat_is_exact_and_a_reader_may_leave_early(ws):
    data = bytes(range(256)) * 20_000
    (ws / "f").write_bytes(data)
    ws.mount().turn("echo new >f")
    assert ws.cowfs("cat", "last", "f", text=False, errors=None).stdout == data
    assert base64.b64decode(ws.json("cat", "last", "f", "--after")["data"]) == b"new\n"
    assert ws.sh("{ cowfs cat last f | head -c1 >/dev/null; } 2>&1") == ""


def test_paths_are_relative_to_the_directory_and_may_name_symlinks(ws):
    ws.sh("mkdir sub d; echo 0 | tee sub/f f d/g ./-x; ln -s f sub/link")
    ws.mount().turn('echo 1 | tee sub/f f ./-x; ln -sf "$OUT" sub/link; rm -r d; ln -s "$OUT" d')
    ws.sh("cd sub; cowfs undo last --keep-times link f")
    assert ws.sh("cat sub/f f; readlink sub/link").split() == ["0", "1", "f"]
    assert ws.cowfs("cat", "1", "d/g").stdout == ws.cowfs("cat", "1", "--", "-x").stdout == "0\n"


def test_a_path_in_place_of_a_ref_gets_the_command_to_paste(ws):
    ws.sh("echo 0 >'a b'")
    ws.mount().turn("rm 'a b'; touch other")
    ws.turn("touch later")
    pasted(ws, ws.cowfs("restore", "a b", "--dry-run", status=1).stderr, "restore")
    ws.cowfs("undo", "a b")
    assert ws.sh("ls").splitlines() == ["a b", "later", "other"]
    ws.sh("echo mine >later")
    assert "diff 2 later`" in ws.cowfs("diff", "later", status=1).stderr


def test_a_conflict_exits_with_3_and_its_hints_lead_to_the_quarantine(ws):
    ws.sh("echo 0 >f")
    ws.mount().turn("echo agent >f")
    ws.sh("echo mine >f")
    refusal = ws.cowfs("undo", status=3).stdout
    assert "Nothing was changed" in refusal
    assert ws.json("undo", status=3)["conflicts"][0]["path"] == "f"
    listed = pasted(ws, pasted(ws, refusal, "--force"), "quarantine list")
    assert ws.sh("cat f") == "0"
    assert pasted(ws, listed, "quarantine cat") == "mine"
    pasted(ws, listed, "quarantine restore")
    assert ws.sh("cat f") == "mine"
    assert ws.cowfs("quarantine", "purge", "--all").stdout.startswith("Purged")
    assert ws.json("quarantine list")["entries"] == []


def test_gaps_are_said_and_a_partial_undo_exits_with_4(ws):
    ws.sh("echo 0 | tee f g x.log")
    ws.mount("--exclude", "*.log").turn("echo 1 | tee f g x.log")
    assert "[coverage: partial]" in ws.cowfs("log").stdout
    ws.sh("echo mine >f")
    report = ws.cowfs("undo", "--skip-conflicts", status=4).stdout
    assert "only in part" in report
    for output in ws.cowfs("show").stdout, report:
        assert re.search(r"Coverage: partial\n.*x\.log", output)


@pytest.mark.parametrize("mounted", [True, False])
def test_undo_from_a_directory_that_the_turn_deleted(ws, mounted):
    ws.sh("mkdir -p d/sub; echo a >d/sub/f")
    if mounted:
        ws.mount()
    printed = ws.sh(f"cd d/sub; cowfs -C {ws.path} run rm -r d; cowfs run true || echo $?; cowfs undo")
    assert printed.startswith("125\nUndid turn 1")
    assert 'cd "$PWD"' in printed
    assert ws.sh("cat d/sub/f") == "a"


def test_mount_names_the_shell_underneath_and_not_itself(ws):
    shell, *printed = ws.sh("echo $$; cowfs mount; cowfs status --json; true").splitlines()
    assert re.search(f'(?s)1 process is bypassing.* {shell} .*cd "\\$PWD"', "\n".join(printed))
    assert [found["pid"] for found in json.loads(printed[-1])["bypassers"]] == [int(shell)]
    assert "Unmounted" in ws.sh("exec cowfs unmount")
    assert "not mounted" in ws.cowfs("status").stdout


def test_mount_from_inside_a_dead_mount_revives_all_of_it(ws):
    (ws / "sub").mkdir()
    ws.mount().kill_daemon()
    assert "dead mount" in ws.cowfs("status").stdout
    assert ws.json("-C sub mount")["workspace"] == str(ws.path)


def test_only_given_flags_override_variables_and_a_store_can_be_named(ws, monkeypatch):
    monkeypatch.setenv("COWFS_KEEP_TURNS", "7")
    monkeypatch.setenv("COWFS_NOTICES", "off")
    status = ws.json("mount", "--store", ws.out / "store", "--max-store-size", "1 GB")
    assert (status["settings"]["keep_turns"], status["settings"]["notices"]) == (7, False)
    assert status["max_store_size"] == 1 << 30
    ws.turn("touch f")
    ws.unmount()
    assert "sound" in ws.cowfs("--store", ws.out / "store", "check").stdout
    assert "Evicted 0 turns" in ws.cowfs("gc", "--store", ws.out / "store").stdout
    ws.cowfs("undo", f"--store={ws.out}/store")
    assert ws.tree() == {}


def test_foreground_and_events_end_with_the_mount(ws):
    daemon = subprocess.Popen([COWFS, "mount", ws.path, "--foreground", "--json"], stdout=subprocess.PIPE)
    assert json.loads(daemon.stdout.readline())["pid"] == daemon.pid
    with Terminal(COWFS, "-C", ws.path, "events") as events:
        ticker = subprocess.Popen(["sh", "-c", f"while cowfs -C {ws.path} begin; do sleep 0.1; done"])
        assert json.loads(events.expect("\n"))["event"] in ("begin", "end")
        ws.unmount()
        assert (events.process.wait(30), daemon.wait(30), ticker.wait(30)) == (0, 0, 0)


def test_doctor_mounts_for_real_and_names_a_bad_setting(ws, monkeypatch):
    assert re.search("trial mount +worked", ws.cowfs("doctor").stdout)
    monkeypatch.setenv("COWFS_KEEP_TURNS", "few")
    problems = [check for check in ws.json("doctor", status=1)["checks"] if check["state"] == "problem"]
    assert [check["name"] for check in problems] == ["settings"]


def test_doctor_gives_the_container_flags_without_the_device(ws):
    script = "mount -t tmpfs none /dev && exec cowfs doctor"
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ws.path)
    assert done.returncode == 1
    assert "--device /dev/fuse --cap-add SYS_ADMIN" in done.stdout
