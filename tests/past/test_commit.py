"""A commit of one turn, judged by what git then says."""

import pytest
from workspaces import manifest


@pytest.fixture
def repo(ws):
    ws.sh("seq 30 | tee f g moved; echo build/ >.gitignore; echo 1 >gone")
    ws.sh("git init -qb main; git add -A; git commit -qm 0")
    return ws.mount()


def test_only_the_turn_is_committed(repo):
    repo.sh("sed -i 1s/.*/earlier/ f; sed -i 28s/.*/staged/ g; echo s >staged; git add g staged")
    script = "sed -i 3s/.*/agent/ f g; mv moved $'odd \\xff'; rm gone"
    script += "; mkdir build; touch build/o; ln -s f l; chmod +x g"
    turn = repo.turn(script, "Use token: hunter2secret")
    repo.sh("sed -i 20s/.*/later/ f")
    files = manifest(repo.path, skip=[".git"])
    assert repo.json("commit", turn, "--dry-run")["outcome"] == "planned"
    done = repo.json("commit", turn)
    assert (done["outcome"], done["branch"], done["commit"]) == (
        "done",
        "main",
        repo.sh("git rev-parse HEAD"),
    )
    assert repo.sh("git log --format=%s") == "Use token: ***\n0"
    assert repo.sh("git show --format= --name-status | cut -c1 | xargs") == "M M D A R"
    assert repo.sh("git show HEAD:f | grep '[a-z]'; git ls-tree HEAD g l | cut -c1-6").split() == [
        "agent",
        "100755",
        "120000",
    ]
    assert repo.sh("git diff --cached | grep '^[+-][a-z]'").split() == ["+staged", "+s"]
    assert repo.sh("git diff | grep '^[+-][a-z]'").split() == ["+earlier", "+later"]
    assert manifest(repo.path, skip=[".git"]) == files
    repo.sh("git fsck --strict")
    assert repo.json("commit", turn)["outcome"] == "nothing"


def test_what_does_not_apply_changes_nothing(repo):
    repo.turn("sed -i 3s/.*/first/ f; echo 1 >untracked", "first")
    repo.turn("sed -i 3s/.*/second/ f; echo 2 >>untracked; echo 1 >>g", "second")
    before = repo.tree(times=True)
    refused = repo.json("commit", 2, status=3)
    assert [conflict["path"] for conflict in refused["conflicts"]] == ["f", "untracked"]
    assert repo.tree(times=True) == before
    repo.cowfs("commit", 2, "g", "-m", "Only g")
    repo.cowfs("commit", "1..2", "f", "untracked")
    assert repo.sh("git status -s; git log --format=%B -2").split() == ["first", "second", "Only", "g"]
    repo.cowfs("commit", 2, "nonesuch", status=1)
    repo.cowfs("commit", 2, "-m", " ", status=2)


def test_a_locked_index_or_a_merge_is_left_alone(repo):
    turn = repo.turn("echo 1 >>f")
    for obstacle in ("index.lock", "refs/heads/main.lock", "MERGE_HEAD"):
        repo.sh(f"git rev-parse HEAD >.git/{obstacle}")
        repo.cowfs("commit", turn, status=3)
        repo.sh(f"rm .git/{obstacle}")
        assert repo.sh("git log --format=%s; git status -s") == "0\n M f"


def test_nothing_that_the_repository_names_is_run(repo):
    repo.sh(
        """printf '#!/bin/sh\\necho $0 >>%s/ran; cat' $OUT >$OUT/spy; chmod +x $OUT/spy
        git add g; touch -d +1hour g .git/index
        for hook in pre-commit commit-msg post-commit reference-transaction post-index-change; do
            cp $OUT/spy .git/hooks/$hook; done
        echo 'g filter=a=b' >.git/info/attributes; git config filter.a=b.clean $OUT/spy
        git config core.fsmonitor $OUT/spy; git config gpg.program $OUT/spy; git config commit.gpgSign true"""
    )
    repo.cowfs("commit", repo.turn("echo 1 >>f"))
    assert "filter" in repo.cowfs("commit", repo.turn("echo 1 >>g"), status=3).stdout
    assert not (repo.out / "ran").exists()
    repo.sh("git add g </dev/null")
    assert (repo.out / "ran").exists()


def test_the_first_commit_line_endings_and_other_repositories(ws):
    ws.sh("git init -q; git config core.autocrlf true; git init -q inner")
    ws.mount().turn("printf 'a\\r\\nb\\r\\n' >f; touch inner/x")
    ws.turn("printf 'c\\r\\n' >>f")
    ws.unmount()
    assert [each["path"] for each in ws.json("commit", 1, status=4)["left_out"]] == ["inner/x"]
    ws.cowfs("commit", "2.1")
    assert (
        ws.sh("git cat-file -s HEAD:f; git status -s f; git log --format=%s")
        == "6\nChanges of 2.1\nChanges of 1"
    )
