"""Git ref by ref, in both formats of refs. The cases share a mount, each in its own directory."""

import itertools
import os
import shlex

import pytest
from restore.units.gits import INIT, git, require_sound, state_of, use_git_for
from support.scenes import done, paths, scratch_workspace
from workspaces import manifest

MINE = "echo u >u; git add u; git commit -qm mine"
FETCH = "git fetch -q . old:refs/remotes/origin/old"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def mounted():
    with scratch_workspace(accelerated=True) as ws:
        yield ws.mount()


class Repository:
    """`main` has commits 1, 2 and 3; `old` is at 1, `feat` has one more than 2, and one thing is stashed."""

    def __init__(self, ws, init):
        self.ws, self.client, self.init = ws, ws.client, init
        self.name = f"r{next(_numbers)}"
        self.path = ws / self.name
        ws.sh(f"mkdir {self.name}")

    def fill(self, options=""):
        self.sh(
            f"""{self.init} {options}; for n in 1 2 3; do echo $n >f$n; git add f$n; git commit -qm $n; done
            git branch old HEAD~2; git switch -qc feat HEAD~; echo w >w; git add w; git commit -qm work
            git switch -q main; echo wip >f1; git stash -q"""
        )
        return self

    def sh(self, script):
        return self.ws.sh(f"cd {self.name}; {script}")

    def underneath(self, script):
        """git enters its work tree by the absolute path, which must therefore not lead into the mount."""
        if os.geteuid() != 0:
            pytest.skip("only root can take the mount away in a namespace")
        bare = f"umount -l {self.ws.path}; cd {self.path}; sleep 0.02; {script}; sleep 0.3"
        self.ws.sh(f"unshare --mount bash -ec {shlex.quote(bare)}", cwd="/")

    def turn(self, script):
        return self.ws.turn(f"cd {self.name}; {script}")

    def state(self):
        require_sound(self.path)
        return state_of(self.path)

    def log(self, ref="HEAD"):
        return git(self.path, "log", "--format=%s", ref).split()

    def undo(self, turn, *paths, **flags):
        return self.client.undo(turn, [f"{self.name}/{path}" for path in paths], **flags)


@pytest.fixture(params=INIT)
def empty(request, mounted, monkeypatch):
    use_git_for(request.param, monkeypatch)
    return Repository(mounted, INIT[request.param])


@pytest.fixture
def repo(empty):
    return empty.fill()


def said(result):
    return [event["text"] for event in result["git"]]


@pytest.mark.parametrize(
    ("options", "earlier", "later"),
    [("", ":", ":"), ("", "git gc -q", ":"), ("--object-format=sha256", ":", "git gc -q --prune=now")],
    ids=["loose", "packed", "pruned since"],
)
def test_a_branch_a_tag_and_the_stash_return_past_later_work(empty, options, earlier, later):
    repo = empty.fill(options)
    repo.sh(f"git tag -am v1 v1 feat; git config branch.feat.remote origin; {earlier}")
    was = repo.state()
    feat, tag = (was.refs[ref][:7] for ref in ("refs/heads/feat", "refs/tags/v1"))
    turn = repo.turn("git branch -qD feat; git tag -d v1; git stash clear")
    repo.sh(f"{MINE}; {FETCH}; echo later >f2; git stash -q; git config branch.old.remote origin")
    repo.sh(f"git reflog expire --expire-unreachable=now HEAD; {later}")
    found = repo.state()
    assert said(repo.client.show(turn)) == [
        f"branch feat: deleted, was at {feat}",
        f"tag v1: deleted, was at {tag}",
        "stash: 1 entry dropped",
    ]
    expected = [
        f"branch feat: deleted, back at {feat}",
        f"tag v1: deleted, back at {tag}",
        "stash: 1 entry back",
    ]
    assert said(repo.undo(turn, dry_run=True)) == expected
    report = done(repo.undo(turn))
    assert said(report) == said(repo.client.show(report["ref"])) == expected
    assert repo.state() == found._replace(refs=was.refs | found.refs, stash=found.stash + was.stash)
    assert repo.sh("git config branch.feat.remote; git config branch.old.remote").split() == ["origin"] * 2
    assert "refs/tags/v1^{}" in git(repo.path, "show-ref", "-d")
    done(repo.client.redo())
    assert repo.state() == found
    repo.sh("git gc -q; git commit -q --allow-empty -m more; git stash pop -q")


@pytest.mark.parametrize("later", [MINE, "echo u >u; git add u"], ids=["commit", "add"])
@pytest.mark.parametrize("accident", ["git reset -q --hard HEAD~2", "git rebase -q --onto feat HEAD~"])
def test_dropped_commits_are_rescued_once_and_the_command_works(repo, accident, later):
    turn = repo.turn(accident)
    repo.sh(later)
    found = repo.state()
    report = repo.undo(turn)
    [rescue] = [event for event in report["git"] if event["kind"] == "rescued"]
    assert (report["outcome"], rescue["commits"][0]["subject"]) == ("partial", "3")
    assert rescue["command"] in report["left"][0]["reason"]
    assert repo.state() == found._replace(refs=found.refs | {rescue["ref"]: rescue["new"]})
    assert (repo.undo(turn)["changes"], (repo.path / "f3").read_text()) == ([], "3\n")
    repo.ws.sh(rescue["command"])
    assert repo.log(f"rescued/main-{rescue['new'][:7]}") == ["3", "2", "1"]


def test_head_its_branch_and_the_index_go_back_past_a_fetch(repo):
    was = repo.state()
    turn = repo.turn(f"git switch -q feat; {MINE}; echo v >v; git add v; git commit -qm more")
    repo.sh(f"{FETCH}; git branch mine old")
    assert said(done(repo.undo(turn))) == ["HEAD: back on main", "feat: 2 commits taken back"]
    now = repo.state()
    assert (now.head, now.staged, repo.log("feat")) == (was.head, was.staged, ["work", "2", "1"])
    assert (repo.log("mine"), repo.log("origin/old"), repo.sh("git status -s")) == (["1"], ["1"], "")


def test_a_rebase_that_stopped_halfway_goes_away(repo):
    repo.sh("echo mine >w; git add w; git commit -qm clash")
    was = repo.state()
    turn = repo.turn("! git rebase -q feat")
    repo.sh("git branch mine old")
    done(repo.undo(turn))
    assert repo.state() == was._replace(refs=was.refs | {"refs/heads/mine": was.refs["refs/heads/old"]})
    assert "rebase" not in repo.sh("git status")


def test_the_path_of_one_ref_moves_it_alone_even_if_it_has_no_file(repo):
    repo.sh("git pack-refs --all")
    was = repo.state()
    turn = repo.turn(f"git branch -qD feat old; {MINE}")
    left = repo.state()
    done(repo.undo(turn, ".git/refs/heads/feat"))
    assert repo.state() == left._replace(refs=left.refs | {"refs/heads/feat": was.refs["refs/heads/feat"]})
    done(repo.undo(turn, ".git/refs/heads/main"))
    assert (repo.log(), repo.state().staged, "refs/heads/old" in repo.state().refs) == (
        ["3", "2", "1"],
        was.staged,
        False,
    )
    done(repo.undo(turn))
    assert repo.state() == was


@pytest.mark.parametrize("later", ["git branch feat old", "git branch feat/x old"])
def test_a_name_that_later_work_holds_stays(repo, later):
    turn = repo.turn("git branch -qD feat")
    repo.sh(later)
    report = repo.undo(turn, force=True)
    assert (report["outcome"], repo.log(later.split()[2])) == ("partial", ["1"])
    assert repo.log(report["git"][-1]["ref"]) == ["work", "2", "1"]
    repo.state()


@pytest.mark.parametrize(
    "damage",
    [
        "find .git -type f -exec sed -i.bak '1s/^/x/' {} +",
        "find .git/objects -type f -exec chmod u+w {} + -exec truncate -s 9 {} +",
        "rm -rf .git/objects/* .git/refs .git/HEAD",
    ],
)
def test_damage_is_taken_back_exactly(repo, damage):
    repo.sh(f"git gc -q; {MINE}")
    was = manifest(repo.path)
    done(repo.undo(repo.turn(damage)))
    assert manifest(repo.path) == was


def test_a_redo_does_not_damage_objects_again(repo):
    was = repo.state()
    done(repo.undo(repo.turn("find .git/objects -type f -exec sed -i '1s/^/x/' {} +")))
    assert paths(repo.client.redo()["notes"]) == [f"{repo.name}/.git"]
    assert repo.state() == was


def test_a_redo_after_a_prune_revives_what_the_history_holds_and_refuses_the_rest(repo):
    turn = repo.turn(MINE)
    left = repo.state()
    done(repo.undo(turn))
    repo.sh("git prune")
    done(repo.client.redo())
    assert repo.state() == left
    done(repo.undo(turn))
    found = repo.state()
    repo.underneath("git prune")
    report = repo.client.redo()
    assert (report["outcome"], paths(report["failures"])[0]) == (
        "partial",
        f"{repo.name}/.git/refs/heads/main",
    )
    assert repo.state() == found


@pytest.mark.parametrize("work", [MINE, "echo u >u; git add u"], ids=["commit", "add"])
def test_a_commit_made_underneath_the_mount_is_a_move(repo, work):
    turn = repo.turn(f"git branch -qD feat; {work}")
    repo.underneath("git commit -q --allow-empty -m unrecorded")
    found = repo.state()
    report = repo.undo(turn)
    now = repo.state()
    assert (repo.log()[0], now.staged) == ("unrecorded", found.staged)
    if "refs/heads/feat" in now.refs:
        assert repo.log("feat")[0] == "work"
    else:
        # Compacting a reftable underneath erases what the turn left of the branch, or every trace of it.
        assert ("reftable" in repo.init, report["outcome"]) == (True, "partial")
        rescued = [repo.log(ref)[0] for ref in now.refs if ref.startswith("refs/cowfs/rescued/feat")]
        assert rescued == ["work"] or "git fsck --lost-found" in report["left"][0]["reason"]


def test_compaction_underneath_casts_no_doubt_on_a_turn_that_deleted_no_ref(repo):
    turn = repo.turn(MINE)
    repo.underneath("git commit -q --allow-empty -m unrecorded; git pack-refs --all")
    done(repo.undo(turn))
    assert repo.log()[:2] == ["unrecorded", "mine"]


@pytest.mark.parametrize(("later", "tip"), [("git status", "3"), ("echo x >f2; git add f2", "mine")])
def test_an_index_too_large_to_be_kept_may_be_refreshed_underneath(repo, later, tip):
    repo.sh(
        """blob=$(git rev-parse :f1); seq -f "100644 $blob\t%0200g" 1500 | git update-index --index-info
        git commit -q --amend -m 3"""
    )
    turn = repo.turn(MINE)
    repo.underneath(f"touch -d 2001-01-01 f1; {later} >/dev/null")
    done(repo.undo(turn))
    assert repo.log()[0] == tip


def test_a_refresh_of_a_split_index_is_no_move(repo):
    repo.sh(
        """git config core.splitIndex true; git config splitIndex.maxPercentChange 0
        git update-index --split-index"""
    )
    was = repo.state()
    turn = repo.turn(MINE)
    index = (repo.path / ".git/index").read_bytes()
    repo.sh("touch -d 2001-01-01 f1 f2; git status")
    assert (repo.path / ".git/index").read_bytes() != index
    done(repo.undo(turn))
    assert repo.state() == was


def test_a_git_directory_is_known_by_its_contents(empty):
    repo = empty.fill("--separate-git-dir=../$(basename $PWD)-state")
    turn = repo.turn(f"git branch -qD feat; {MINE}")
    repo.sh("git branch mine")
    report = done(repo.undo(turn))
    assert {event["repository"] for event in report["git"]} == {f"{repo.name}-state"}
    assert (repo.state().head, repo.log(), repo.log("mine")[0]) == (
        "refs/heads/main",
        ["3", "2", "1"],
        "mine",
    )


def test_branches_return_into_a_fresh_clone_of_a_deleted_repository(repo):
    repo.sh(f"git clone -q --bare --single-branch --no-local . $OUT/{repo.name}")
    turn = repo.turn("rm -rf .git")
    repo.sh(f"{repo.init}; git fetch -q $OUT/{repo.name} main; git reset -q FETCH_HEAD; {MINE}")
    done(repo.undo(turn))
    assert (len(repo.state().stash), repo.log()[0], repo.log("feat")[0]) == (1, "mine", "work")


@pytest.mark.parametrize("script", ["git branch -qD old", "git branch -qD old feat; git stash clear"])
def test_refs_that_were_purged_are_not_claimed_to_be_back(repo, script):
    repo.sh("git gc -q")
    turn = repo.turn(script)
    repo.sh(MINE)
    done(repo.undo(turn))
    redo = done(repo.client.redo())["ref"]
    repo.client.purge(all=True)
    report = repo.client.restore(redo)
    assert report["outcome"] == "partial" and "refs/heads/old" not in repo.state().refs
    assert all("purged" in failure["reason"] for failure in report["failures"])


def test_a_worktree_outside_is_named_and_keeps_working(repo):
    tree = repo.ws.out / f"{repo.name}-tree"
    for script in (f"git worktree add -q -b side {tree}", f"cd {tree}; {MINE}"):
        report = repo.undo(repo.turn(script))
        assert report["outcome"] == "partial" and str(tree) in report["left"][0]["reason"]
        assert (git(tree, "status", "-sb"), repo.state().head) == ("## side", "refs/heads/main")
    report = repo.undo(repo.turn(f"git worktree remove {tree}"))
    assert report["outcome"] == "partial" and "stay deleted" in report["left"][0]["reason"]


def test_a_git_directory_outside_is_named_if_the_turn_changed_it(empty):
    repo = empty.fill("--separate-git-dir=$OUT/$(basename $PWD)")
    repo.sh("sleep 0.02")
    assert done(repo.undo(repo.turn("echo x >f1")))["notes"] == []
    report = repo.undo(repo.turn(f"sleep 0.02; {MINE}"))
    assert report["outcome"] == "partial" and str(repo.ws.out / repo.name) in report["left"][0]["reason"]


def test_work_on_a_git_directory_outside_is_named_though_no_file_here_changed(ws):
    ws.sh("git init -q --separate-git-dir=$OUT/git; echo 1 >f; git add f; git commit -qm 1; git branch feat")
    ws.mount()
    with ws.client.turn():
        for script in ("echo 2 >f", "sleep 0.02; git commit -qam 2"):
            with ws.client.step(script):
                ws.sh(script)
    report = ws.client.undo(dry_run=True)
    assert str(ws.out / "git") in report["left"][0]["reason"]
    ws.turn("sleep 0.02; git branch -D feat")
    ws.turn("git log")
    report = ws.client.undo()
    assert [each["ref"] for each in report["targets"] + report["passed_over"]] == ["1", "2"]
    assert str(ws.out / "git") in report["passed_over"][0]["reason"]
    assert (ws.client.undo(2)["outcome"], ws.client.undo(3)["outcome"]) == ("partial", "nothing")


def test_a_git_that_is_at_work_is_a_conflict_and_no_hook_runs(repo):
    turn = repo.turn(MINE)
    repo.sh(
        """touch .git/index.lock; mkdir .git/hooks
        printf '#!/bin/sh\\ntouch $OUT/ran' >.git/hooks/reference-transaction
        chmod +x .git/hooks/*"""
    )
    report = repo.undo(turn)
    assert (paths(report["conflicts"]), report["ways_out"]) == (
        [f"{repo.name}/.git/index.lock"],
        ["skip_conflicts"],
    )
    repo.sh("rm .git/index.lock")
    done(repo.undo(turn))
    assert (repo.log()[0], (repo.ws.out / "ran").exists()) == ("3", False)


def test_refs_that_jj_shares_stay_while_its_own_state_does(repo):
    repo.sh("mkdir -p .jj/repo .jj/working_copy; echo '*' >.jj/.gitignore; echo 0 >.jj/repo/op")
    turn = repo.turn(f"{MINE}; echo 1 >.jj/repo/op")
    repo.sh("echo 2 >.jj/working_copy/state")
    found = repo.state()
    assert paths(repo.undo(turn, skip_conflicts=True)["conflicts"]) == [f"{repo.name}/.jj"]
    assert repo.state() == found
    done(repo.undo(turn, force=True))
    assert (repo.log()[0], repo.sh("cat .jj/*/*")) == ("3", "0")


def test_the_terminal_and_the_model_hear_of_it_in_the_same_words(repo):
    turn = repo.client.call("begin", {"session": repo.name})
    repo.sh(f"git stash clear; {MINE}")
    repo.client.call("end", {"session": repo.name})
    shown = repo.ws.cowfs("show", turn["id"]).stdout
    assert "main: 1 commit added" in shown and "stash: 1 entry dropped" in shown
    undone = repo.ws.cowfs("undo", turn["id"]).stdout
    for text in (undone, repo.client.call("notices", {"session": repo.name})["text"]):
        assert "main: 1 commit taken back" in text and "stash: 1 entry back" in text
