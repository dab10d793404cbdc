"""After any restore git is sound, and no commit that is being kept is lost."""

import pytest
from support.scenes import REPOSITORY, done, paths, texts

COMMIT_F = "echo 1 >f; git commit -qam agent"


@pytest.fixture
def repo(ws):
    ws.sh(f"echo 0 | tee f g; {REPOSITORY}")
    return ws


def state(ws, directory="."):
    """The subjects of HEAD's commits and the short status, once fsck has passed."""
    git = f"git -C {directory}"
    ws.sh(f"{git} fsck --full --strict")
    return ws.sh(f"{git} log --format=%s").split(), ws.sh(f"{git} status -s | tr ' ' _").split()


def test_a_commit_goes_with_its_turn_despite_a_refresh_and_its_objects_stay(repo):
    repo.mount().turn(COMMIT_F)
    commit, index = repo.sh("git rev-parse HEAD"), (repo / ".git/index").read_bytes()
    repo.sh("touch -d 2001-01-01 g; git status")
    assert (repo / ".git/index").read_bytes() != index
    done(repo.client.undo())
    assert state(repo) == (["start"], [])
    assert repo.sh(f"git show {commit}:f") == "1"
    done(repo.client.redo())
    assert state(repo) == (["agent", "start"], [])


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("echo u >u; git add u; git commit -qm mine", (["mine", "agent", "start"], ["_M_f"])),
        ("echo staged >g; git add g", (["agent", "start"], ["_M_f", "M__g"])),
        ("git switch -qc mine", (["agent", "start"], ["_M_f"])),
        ("cd $UNDER; git commit -q --allow-empty -m mine; sleep 1", (["mine", "agent", "start"], ["_M_f"])),
    ],
    ids=["commit", "staged", "branch", "commit underneath"],
)
def test_a_repository_that_moved_on_is_left_alone(repo, later, expected):
    repo.mount().turn(COMMIT_F)
    repo.sh(later)
    report = done(repo.client.undo())
    assert ".git" in paths(report["notes"])
    assert (texts(repo)["f"], state(repo)) == ("0", expected)


def test_a_staged_index_and_a_stash_come_back(repo):
    repo.sh("echo stashed >f; git stash -q; echo staged >g; git add g; echo unstaged >g")
    repo.mount().turn(
        "git reset -q --hard; git stash clear; git reflog expire --expire=now --all; git gc -q --prune=now"
    )
    done(repo.client.undo())
    assert state(repo) == (["start"], ["MM_g"])
    assert repo.sh("git show :g stash:f").split() == ["staged", "stashed"]
    done(repo.client.redo())
    assert state(repo) == (["start"], [])


def test_gc_before_or_after_a_kept_commit(repo):
    packing = repo.mount().turn("git gc -q; echo n >n")
    repo.sh("echo mine >g; git commit -qam mine")
    done(repo.client.undo(packing))
    assert state(repo) == (["mine", "start"], [])
    repo.turn(COMMIT_F)
    repo.sh("git gc -q --prune=now")
    done(repo.client.undo())
    assert state(repo) in [(["agent", "mine", "start"], ["_M_f"]), (["mine", "start"], [])]


def test_a_ref_does_not_return_to_a_commit_that_was_pruned_since(repo):
    repo.sh("git switch -qc side; git commit -q --allow-empty -m side; git switch -q main")
    repo.mount().turn("git branch -qD side; echo n >n")
    repo.sh("git reflog expire --expire=now --all; git prune")
    done(repo.client.undo())
    assert state(repo) == (["start"], [])


def test_a_new_repository_survives_if_someone_committed_to_it(ws):
    ws.sh("echo 0 >f")
    ws.mount().turn(REPOSITORY + "; echo n >n")
    ws.sh("echo mine >f; git commit -qam mine")
    done(ws.client.undo())
    assert state(ws) == (["mine", "start"], [])


def test_a_deleted_repository_is_not_mixed_into_a_new_one(repo):
    repo.mount().turn("rm -rf .git g")
    repo.sh("git init -q -b other; git add f; git commit -qm mine")
    repo.client.undo(skip_conflicts=True)
    assert state(repo) == (["mine"], ["??_g"])


def test_one_path_of_a_commit_or_of_the_repository(repo):
    turn = repo.mount().turn("echo 1 | tee f g; git commit -qam agent")
    done(repo.client.undo(turn, ["f"]))
    assert state(repo) == (["agent", "start"], ["_M_f"])
    repo.client.undo(turn, [".git/objects"])
    assert state(repo) == (["agent", "start"], ["_M_f"])
    repo.client.undo(turn, [".git/refs"])
    assert state(repo) in [(["agent", "start"], ["_M_f"]), (["start"], ["_M_g"])]


@pytest.mark.parametrize(
    "script",
    [
        "echo 1 >f; git add f",
        "mv .git aside; git init -q; git add f",
        "rm -rf .git; git init -q; git add f",
    ],
)
def test_an_index_that_goes_back_hides_no_edit_made_in_the_second_of_its_writing(repo, script):
    repo.sh("git config core.trustctime false; touch -d 2001-01-01 g; git add g")
    repo.sh("echo 1 >g; touch -d 2001-01-01 g .git/index")
    assert repo.sh("git --no-optional-locks status -s").split() == ["M", "g"]
    repo.mount().turn(script)
    done(repo.client.undo())
    assert state(repo) == (["start"], ["_M_g"])


@pytest.mark.parametrize(("path", "keeps_it"), [(".jj/working_copy/tree_state", True), ("site/index", False)])
def test_only_a_stat_cache_keeps_its_old_mtime(ws, path, keeps_it):
    ws.sh(f"mkdir -p $(dirname {path}); echo old >{path}; touch -d @1000 {path}")
    ws.mount().turn(f"echo new >{path}")
    done(ws.client.undo())
    assert ((ws / path).read_text(), (ws / path).stat().st_mtime == 1000) == ("old\n", keeps_it)


def test_restore_takes_later_commits_back_and_redo_returns_them(repo):
    repo.mount().client.checkpoint("good")
    repo.turn(COMMIT_F)
    repo.sh("git switch -qc mine; git commit -q --allow-empty -m mine; git gc -q")
    done(repo.client.restore("good"))
    assert state(repo) == (["start"], [])
    done(repo.client.redo())
    assert state(repo) == (["mine", "agent", "start"], [])


def test_nested_repositories_are_restored_separately(repo):
    repo.sh(f"echo inner >.git/info/exclude; mkdir inner; cd inner; echo 0 >f; {REPOSITORY}")
    repo.mount().turn(f"{COMMIT_F}; cd inner; {COMMIT_F}")
    repo.sh("git -C inner commit -q --allow-empty -m mine")
    assert paths(done(repo.client.undo())["notes"]) == ["inner/.git"]
    assert state(repo) == (["start"], [])
    assert state(repo, "inner") == (["mine", "agent", "start"], ["_M_f"])


def test_worktrees(repo):
    repo.sh("echo tree >.git/info/exclude")
    repo.mount().turn(f"git worktree add -q tree; cd tree; {COMMIT_F}")
    done(repo.client.undo())
    assert (state(repo), repo.sh("git worktree list | wc -l")) == ((["start"], []), "1")
    done(repo.client.redo())
    assert state(repo, "tree") == (["agent", "start"], [])
    repo.turn("cd tree; echo 1 >g; git commit -qam second")
    repo.sh("git -C tree commit -q --allow-empty -m mine")
    done(repo.client.undo())
    assert state(repo, "tree") == (["mine", "second", "agent", "start"], ["_M_g"])


def test_submodules(repo):
    repo.sh(
        """git clone -q . $OUT/library
        git -c protocol.file.allow=always submodule -q add $OUT/library sub; git commit -qm sub"""
    )
    repo.mount().turn(f"(cd sub; {COMMIT_F}); git commit -qam bump")
    done(repo.client.undo())
    assert (state(repo), state(repo, "sub")) == ((["sub", "start"], []), (["start"], []))
    done(repo.client.redo())
    repo.sh("git -C sub commit -q --allow-empty -m mine")
    done(repo.client.undo())
    assert state(repo, "sub") == (["mine", "agent", "start"], ["_M_f"])
    assert state(repo)[0][-2:] == ["sub", "start"]


def test_a_bare_repository_keeps_a_later_push(repo):
    repo.sh("git init -q --bare -b main remote.git; echo remote.git >.git/info/exclude")
    repo.mount().turn("git push -q remote.git main; echo n >n")
    repo.sh("git commit -q --allow-empty -m mine; git push -q remote.git main:mine")
    done(repo.client.undo())
    repo.sh("git -C remote.git fsck --full")
    assert repo.sh("git -C remote.git log --format=%s mine").split() == ["mine", "start"]
