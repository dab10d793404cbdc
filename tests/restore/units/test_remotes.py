"""What lies beyond a repository: its remote, the history that it has not fetched, and its other worktrees."""

import re

import pytest
from restore.units.gits import INIT, git, require_sound, use_git_for
from support.scenes import done, paths
from workspaces import Workspace

MINE = "git commit -q --allow-empty -m mine"


@pytest.fixture(params=INIT)
def clone(request, ws, monkeypatch):
    """Of a remote with five commits on `main`, and one more on `feat`."""
    use_git_for(request.param, monkeypatch)
    ws.sh(
        f"""{INIT[request.param]} --bare $OUT/remote; {INIT[request.param]}
        git remote add origin file://$OUT/remote
        for n in 1 2 3 4 5; do echo $n >f; git add f; git commit -qm $n; done
        git push -qu origin main
        git push -q origin $(git commit-tree -p main -m feat main^{{tree}}):refs/heads/feat"""
    )
    return ws.mount()


def tips(ws, branch):
    return git(ws.path, "rev-parse", f"origin/{branch}"), git(ws.out / "remote", "rev-parse", branch)


def length(ws):
    require_sound(ws.path)
    return int(git(ws.path, "rev-list", "--count", "HEAD"))


@pytest.mark.parametrize(
    "work", ["git commit -qam 6; git push -q", "git commit -qam 5b --amend; git push -qf"]
)
def test_a_pushed_ref_stays_and_the_given_command_takes_the_remote_back(clone, work):
    before = git(clone.path, "rev-parse", "main")
    clone.turn(f"echo bad >f; {work}; git fetch -q")
    report = clone.json("undo", status=4)
    assert paths(report["left"]) == [".git/refs/remotes/origin/main"]
    assert git(clone.path, "rev-parse", "main") == before != tips(clone, "main")[0] == tips(clone, "main")[1]
    assert git(clone.path, "for-each-ref", "refs/cowfs") == ""
    clone.sh(re.search("`(.*)`", report["left"][0]["reason"])[1])
    assert tips(clone, "main") == (before, before)


def test_a_branch_that_a_push_deleted_is_rescued(clone):
    before, _ = tips(clone, "feat")
    clone.cowfs("run", "--", "git", "-C", clone.path, "push", "-qd", "origin", "feat")
    report = clone.json("undo", status=4)
    assert git(clone.path, "for-each-ref", "--format=%(refname)", "--contains", before).startswith(
        "refs/cowfs/"
    )
    clone.sh(re.search("`(.*)`", report["left"][0]["reason"])[1])
    assert tips(clone, "feat") == (before, before)


@pytest.mark.parametrize("packing", ["true", "git pack-refs --all"])
@pytest.mark.parametrize(
    "work", ["git push -qd origin feat", "git -C $OUT/remote branch -qD feat; git fetch -q --prune"]
)
def test_a_deleted_remote_branch_stays_deleted_whatever_the_label(clone, work, packing):
    before, _ = tips(clone, "feat")
    clone.sh(packing)
    (clone.out / "tidy").write_text(work)
    clone.cowfs("run", "--", "env", f"OUT={clone.out}", "sh", "-ec", f"cd {clone.path}; . $OUT/tidy")
    report = clone.json("undo", status=4)
    assert paths(report["left"]) == [".git/refs/remotes/origin/feat"]
    assert git(clone.path, "for-each-ref", "refs/remotes/origin/feat") == ""
    clone.sh(re.search("`(.*)`", report["left"][0]["reason"])[1])
    assert tips(clone, "feat") == (before, before)


@pytest.mark.parametrize("clone", list(INIT)[:1], indirect=True)
@pytest.mark.parametrize(
    ("work", "ref"),
    [
        ("git push -q; git remote remove origin", "origin/main"),
        ("git push -q origin main:new; git remote remove origin", "origin/new"),
        ("git remote add other $OUT/remote; git push -q other main; git remote remove other", "other/main"),
        ("git push -q; rm -rf .git", "origin/main"),
    ],
)
def test_a_push_is_named_though_the_work_then_deleted_its_reflog(clone, work, ref):
    before = git(clone.path, "rev-parse", "main")
    clone.turn(f"{MINE}; {work}")
    assert paths(clone.json("undo", status=4)["left"]) == [f".git/refs/remotes/{ref}"]
    assert git(clone.path, "rev-parse", "main") == before
    require_sound(clone.path)


@pytest.mark.parametrize("clone", list(INIT)[:1], indirect=True)
def test_a_fetch_before_the_removal_of_the_remote_is_no_push(clone):
    clone.sh("git -C $OUT/remote update-ref refs/heads/main feat")
    before = git(clone.path, "for-each-ref")
    with clone.client.turn("tidy"):
        for command in ("git fetch -q", "git remote remove origin"):
            with clone.client.step("bash"):
                clone.sh(command)
    done(clone.client.undo())
    assert git(clone.path, "for-each-ref") == before


def test_tracking_refs_whose_files_were_destroyed_come_back(clone):
    before = git(clone.path, "for-each-ref")
    for packing, damage in (
        ("true", "rm -rf .git/logs .git/refs/remotes .git/reftable"),
        ("git pack-refs --all", "rm -rf .git/logs .git/packed-refs .git/reftable/*.ref"),
    ):
        clone.sh(packing)
        done(clone.client.undo(clone.turn(damage)))
        assert git(clone.path, "for-each-ref") == before


def test_what_no_push_moved_goes_back(clone):
    before = git(clone.path, "for-each-ref")
    clone.sh("git -C $OUT/remote update-ref refs/heads/main feat")
    for work in ("git fetch -q", "git remote rename origin upstream", "git remote remove origin"):
        done(clone.client.undo(clone.turn(work)))
        done(clone.client.redo())
        done(clone.client.undo())
        assert git(clone.path, "for-each-ref") == before


@pytest.mark.parametrize("later", ["", "; git reflog expire --expire=now --all; git gc -q --prune=now"])
def test_a_shallow_fetch_goes_back_under_later_work(clone, later):
    turn = clone.turn("git fetch -q --depth=1")
    clone.sh(MINE + later)
    assert length(clone) == 2
    done(clone.client.undo(turn))
    assert length(clone) == 6 and not (clone / ".git/shallow").exists()


def test_commits_that_came_without_their_parents_stay_shallow(clone):
    clone.sh(
        """cd $OUT/remote; for n in 6 7; do
        git update-ref refs/heads/main $(git commit-tree -p main -m $n main^{tree}); done"""
    )
    turn = clone.turn("git fetch -q --depth=1")
    clone.sh(f"git switch -qc mine origin/main; {MINE}")
    done(clone.client.undo(turn))
    assert length(clone) == 2
    assert git(clone.path, "rev-list", "--count", "origin/feat") == "6"


def test_a_deepening_goes_back_under_later_work(clone):
    clone.sh("git fetch -q --depth=1")
    turn = clone.turn("git fetch -q --deepen=2")
    clone.sh(MINE)
    done(clone.client.undo(turn))
    assert length(clone) == 2


@pytest.fixture
def worktree(ws, monkeypatch):
    """A workspace that is a linked worktree of `ws`, which is mounted."""
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    (ws.root / "linked").mkdir()
    linked = Workspace(ws.root / "linked")
    ws.sh(f"git init -q -b main; echo 0 >f; git add f; git commit -qm 0; git worktree add -q {linked.path}")
    ws.mount()
    yield linked
    linked.close()


@pytest.mark.parametrize("later", ["true", MINE])
def test_a_commit_in_a_worktree_of_a_mounted_repository_is_named(ws, worktree, later):
    turn = worktree.mount().turn("sleep 0.02; echo 1 >f; git commit -qam 1")
    worktree.sh(f"sleep 0.02; {later}")
    (left,) = worktree.json("undo", turn, status=4)["left"]
    assert f"`cowfs -C {ws.path} log`" in left["reason"]


def test_enable_neither_suggests_nor_takes_a_root_in_another_workspace(ws, worktree):
    said = worktree.cowfs("enable").stdout
    assert "--also" not in said and f"cowfs -C {ws.path} log" in said
    assert str(ws.path) in worktree.cowfs("enable", "--also", ws / ".git", status=1).stderr
    worktree.unmount()
    worktree.mount()


def test_a_repository_is_not_enabled_while_its_git_directory_is_a_root_of_another(ws, worktree):
    ws.unmount()
    assert f"--also {ws / '.git'}" in worktree.cowfs("enable").stdout
    worktree.cowfs("enable", "--also", ws / ".git")
    assert str(worktree.path) in ws.cowfs("enable", status=1).stderr
