"""Directories beside, around and away from the workspace, in its history."""

import os
import shutil
import subprocess

import pytest
from support.rigs import needs_root
from support.scenes import configure, done
from workspaces import manifest

pytestmark = needs_root


@pytest.fixture
def lib(ws):
    ws.sh("mkdir -p ../lib/d; echo a >../lib/f; echo g >../lib/d/g; ln ../lib/f ../lib/d/h; echo a >f")
    return ws.root / "lib"


def run(ws, script, *flags, status=0):
    return ws.cowfs("run", *flags, "--", "bash", "-ec", script, status=status)


def paths(result):
    return sorted(change["path"] for change in result["changes"])


def test_one_undo_spans_the_roots_with_nothing_mounted(ws, lib):
    before = ws.tree(), manifest(lib)
    run(ws, "echo b >f; mv ../lib/d d; echo b >>../lib/f; mv f ../lib/moved", "--also", "../lib")
    after = ws.tree(), manifest(lib)
    assert {"../lib/moved", "../lib/d/g", "d/g", "f"} <= set(paths(ws.client.show()))
    assert f"{lib}/moved" in ws.cowfs("show").stdout
    assert ws.cowfs("cat", 1, "../lib/d/g").stdout == "g\n"
    done(ws.client.undo())
    assert (ws.tree(), manifest(lib)) == before
    assert "../lib/moved" in [entry["path"] for entry in ws.client.quarantine()["entries"]]
    done(ws.client.redo())
    assert (ws.tree(), manifest(lib)) == after


def test_a_conflict_in_one_root_stops_all_and_paths_choose(ws, lib):
    run(ws, "echo b >f; echo b >../lib/d/g; echo n >../lib/n", "--also", lib)
    (lib / "d/g").write_text("mine\n")
    assert [each["path"] for each in ws.json("undo", status=3)["conflicts"]] == ["../lib/d/g"]
    assert (ws / "f").read_text() == "b\n"
    assert paths(ws.json("undo", 1, ".")) == ["f"]
    assert paths(ws.json("undo", 1, lib / "n")) == ["../lib/n"]


def test_a_root_that_was_replaced_is_not_written_to(ws, lib):
    run(ws, "echo b >f; rm -r ../lib/d", "--also", lib)
    lib.rename(ws.root / "away")
    lib.mkdir()
    report = ws.json("undo", status=3)
    assert ([each["path"] for each in report["conflicts"]], report["ways_out"]) == (
        ["../lib"],
        ["skip_conflicts"],
    )
    ws.json("undo", "--force", status=4)
    assert os.listdir(lib) == []


def test_a_mount_records_its_roots_for_everyone_and_takes_them_along(both):
    both.sh("mkdir ../lib; echo a >../lib/f")
    lib = both.root / "lib"
    configure(both, f'also = "{lib}"')
    both.mount().turn("rm ../lib/f; echo n >../lib/n")
    assert both.client.status()["roots"] == [{"path": str(lib), "recorded": "always"}]
    done(both.client.undo())
    assert os.listdir(lib) == ["f"]
    with open(lib / "f"):
        both.cowfs("unmount", status=3)
    both.turn("echo b >../lib/f")
    both.unmount()
    assert not os.path.ismount(lib)
    done(both.client.undo())
    assert (lib / "f").read_text() == "a\n"


def test_roots_outlive_the_daemon(ws, lib):
    before = manifest(lib)
    ws.sh("mkdir ../other; echo o >../other/o")
    ws.mount("--also", lib)
    pid = "$(cowfs status --json | python3 -c 'import json, sys; print(json.load(sys.stdin)[\"pid\"])')"
    run(ws, f"p={pid}; cd ../lib/d; kill -9 $p; rm g ../../other/o; echo n >n", "--also", "../other")
    done(ws.client.undo())
    assert (manifest(lib), os.listdir(ws.root / "other")) == (before, ["o"])
    ws.unmount()


def test_only_the_command_sees_a_root_added_to_a_live_mount(ws, lib):
    ws.mount()
    script = f"mountpoint -q ../lib; ! grep -q ' {lib} ' /proc/{os.getpid()}/mountinfo || exit 1; rm ../lib/f"
    assert "no effect" not in run(ws, script, "--also", lib).stderr
    assert paths(done(ws.client.undo())) == ["../lib/f"]


@pytest.mark.parametrize("mounted", [False, True])
def test_a_root_may_hold_the_workspace(ws, mounted):
    top = ws.out / "top"
    project = top / "src/project"
    ws.sh("mkdir -p top/src/project top/src/other; echo a | tee top/{rc,src/other/f,src/project/f}", ws.out)
    before = manifest(top)
    if mounted:
        ws.cowfs("mount", project, "--also", top)
    script = f"! mv {top}/src {top}/x || exit 1; ls -lR {top}; rm -rf {top}/* || true"
    ws.cowfs("-C", project, "run", "--also", top, "--", "bash", "-ec", script)
    changed = paths(ws.json(f"-C {project} show"))
    assert changed == ["../../rc", "../other", "../other/f", "f"]
    assert paths(ws.json(f"-C {project} show", 1, "..")) == changed[1:]
    ws.cowfs("-C", project, "undo")
    assert manifest(top) == before
    if mounted:
        ws.cowfs("unmount", project)
    assert str(top) not in open("/proc/self/mounts").read()  # noqa: SIM115


def test_a_root_on_another_filesystem(ws):
    far = ws.root / "far"
    far.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "far", far], check=True)
    try:
        ws.sh("mkdir ../far/d; echo a >../far/d/f; echo b >g")
        before = ws.tree(), manifest(far)
        run(ws, "mv ../far/d .; mv g ../far", "--also", far)
        done(ws.client.undo())
        assert (ws.tree(), manifest(far)) == before
    finally:
        subprocess.run(["umount", far], check=True)


def test_a_root_inside_a_later_one_keeps_its_history(ws):
    ws.sh("mkdir -p top/lib; echo 0 >top/lib/f", ws.out)
    lib = ws.out / "top/lib"
    for number, root in enumerate([lib, lib.parent, lib], 1):
        run(ws, f"echo {number} >{lib}/f", "--also", root)
    assert [turn["id"] for turn in ws.client.log([str(lib / "f")])["turns"]] == [3, 2, 1]
    done(ws.client.undo(count=3))
    assert (lib / "f").read_text() == "0\n"


def test_a_linked_worktree_is_offered_its_repository(ws):
    shutil.rmtree(ws.path)
    ws.sh(
        "git init -q main; cd main; git commit -q --allow-empty -m 1; git worktree add -q ../workspace",
        ws.root,
    )
    repository = ws.root / "main/.git"
    assert f"--also {repository}" in run(ws, "true").stderr
    head = ws.sh("git rev-parse HEAD")
    assert "--also" not in run(ws, "echo a >f; git add f; git commit -qm 2", "--also", repository).stderr
    done(ws.client.undo())
    assert ws.sh("git fsck 2>/dev/null >&2; git status -s; git rev-parse HEAD") == head


@pytest.mark.parametrize("also", ["/", "/proc/sys", "../absent", "../file", "../state"])
def test_a_root_that_cannot_be_recorded_stops_the_command(ws, also):
    ws.sh("touch ../file")
    said = run(ws, "touch ran", "--also", also, status=125).stderr
    assert "cannot record" in said and "hint:" in said
    assert os.listdir(ws.path) == []
