"""A commit of one turn, checked against what git then reports."""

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
    before = repo.tree()
    refused = repo.json("commit", 2, status=3)
    assert [conflict["path"] for conflict in refused["conflicts"]] == ["f", "untracked"]
    assert repo.tree() == before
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


def hook(name, body):
    return f"printf '#!/bin/sh\\n%s\\n' '{body}' >.git/hooks/{name}; chmod +x .git/hooks/{name}"


def test_the_users_hooks_filters_and_signature_apply(repo):
    repo.sh(
        f"""ssh-keygen -q -t ed25519 -N '' -f $OUT/key; git config gpg.format ssh
        git config user.signingkey $OUT/key.pub; git config commit.gpgsign true
        echo 'tr a-z A-Z' >shout; git config filter.shout.clean 'sh ./shout'
        echo 'g filter=shout' >.gitattributes
        {hook("pre-commit", "echo checking; echo formatted >>new; git add new")}
        {hook("commit-msg", "echo Reviewed >>$1")}"""
    )
    turn = repo.turn("echo quiet >>g; echo 1 >new; git config user.name agent", "Work")
    assert "checking" in repo.cowfs("commit", turn).stderr
    assert repo.sh("git show HEAD:g | tail -1; git show HEAD:new").split() == ["QUIET", "1", "formatted"]
    assert repo.sh("git log -1 --format=%B; git status -s -uno") == "Work\nReviewed"
    assert "gpgsig" in repo.sh("git cat-file commit HEAD")


def test_a_hook_that_refuses_leaves_the_index_as_it_was(repo):
    repo.sh(hook("pre-commit", "echo too untidy; exit 1"))
    turn = repo.turn("echo 1 >>f; rm gone; echo 1 >new; git add -N new")
    before = repo.sh("git status -s; git log --oneline")
    assert "too untidy" in repo.json("commit", turn, status=1)["error"]["message"]
    assert repo.sh("git status -s; git log --oneline") == before


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (hook("post-commit", "touch ran"), ".git/hooks/post-commit"),
        ("rm .git/hooks/pre-commit", ".git/hooks/pre-commit"),
        ("chmod -x .git/hooks/pre-commit", ".git/hooks/pre-commit"),
        ("echo touch ran >>lint", "lint"),
        ("git config core.fsmonitor 'touch ran'", ".git/config"),
        ("git config -f included filter.x.clean 'touch ran; cat'", "included"),
        ("git config --unset commit.gpgsign", ".git/config"),
    ],
)
def test_a_program_that_an_agent_changed_is_not_run(repo, change, path):
    repo.sh(f"echo true >lint; {hook('pre-commit', 'sh lint')}; echo 'f filter=x' >.gitattributes")
    repo.sh("git config include.path ../included; git config commit.gpgsign false")
    earlier = repo.turn(change)
    turn = repo.turn("echo 1 >>f")
    refused = repo.json("commit", turn, status=3)
    assert (refused["cause"], [each["path"] for each in refused["conflicts"]]) == ("programs", [path])
    assert not (repo / "ran").exists()
    assert repo.client.commit(turn, trust_hooks=True, dry_run=True)["outcome"] == "planned"
    repo.client.undo(earlier)
    assert repo.client.commit(turn)["outcome"] == "done"


def test_a_later_edit_of_the_config_does_not_vouch_for_an_agents(repo):
    turn = repo.turn("echo 1 >>f; git config core.hooksPath elsewhere")
    repo.sh("git config user.name me")
    assert repo.client.commit(turn)["cause"] == "programs"
    repo.sh("git config --unset core.hooksPath")
    assert repo.client.commit(turn)["outcome"] == "done"


def test_secret_ignored_and_overlooked_files_stay_out(repo):
    repo.sh(
        """echo '*.draft' >$OUT/ignore; git config -f $OUT/more core.excludesFile $OUT/ignore
        git config include.path $OUT/more; git update-index --skip-worktree g
        git update-index --assume-unchanged moved
        echo A=1 >.envrc"""
    )
    turn = repo.turn("echo 1 | tee -a f g moved :a.draft .env.example; echo A=2 >.env; mv .envrc harmless")
    done = repo.json("commit", turn, status=4)
    assert done["paths"] == [".env.example", "f"]
    assert [each["path"] for each in done["left_out"]] == [".env", "harmless"]
    assert [each["path"] for each in done["passed_over"]] == ["g", "moved"]
    repo.sh("if git cat-file -e $(git hash-object .env); then exit 1; fi")
    assert repo.json("commit", turn, ".env", "--secrets")["paths"] == [".env"]


@pytest.mark.parametrize("way", [["undo", "1", "g"], ["restore", "1", "g"]])
def test_what_was_undone_stays_out(repo, way):
    repo.turn("sed -i 1s/.*/x/ f g")
    repo.cowfs(*way)
    rejected = repo.turn("echo 1 >rejected")
    repo.client.undo()
    assert repo.client.commit(rejected)["outcome"] == "nothing"
    assert repo.client.commit(1, dry_run=True)["paths"] == ["f"]
    assert repo.client.commit(f"1..{rejected}")["paths"] == ["f"]
    assert repo.sh("git status -s") == ""


def committed_lines(repo, path="f"):
    return [line for line in repo.sh(f"git show HEAD:{path}").split() if not line.isdecimal()]


@pytest.mark.parametrize("ref", ["1", "1.1", "1..2"])
def test_hunks_that_were_undone_stay_out(repo, ref):
    repo.turn("sed -i '1s/.*/one/; 15s/.*/two/; 30s/.*/three/' f; sed -i 1s/.*/x/ g")
    repo.cowfs("undo", "1", "f", "--hunk", "1")
    repo.turn("touch later")
    repo.cowfs("undo", "1.1", "f", "--hunk", "3", "--merge")
    repo.cowfs("undo", "1", "g", "--hunk", "1")
    assert repo.client.commit(ref)["paths"] == ["f", "later"][: 1 + (".." in ref)]
    assert committed_lines(repo) == ["two"]
    assert repo.sh("git status -suno") == ""


def test_a_hunk_that_was_redone_is_committed(repo):
    repo.turn("sed -i '1s/.*/one/; 30s/.*/two/' f")
    repo.cowfs("undo", "1", "f", "--hunk", "1")
    repo.cowfs("redo")
    repo.client.commit(1)
    assert committed_lines(repo) == ["one", "two"]


@pytest.mark.parametrize(
    ("in_the_turn", "afterwards", "path"),
    [
        ("mv f h", "true", "h"),
        ("true", "sed -i 15s/.*/mine/ f", "f"),
        ("true", "mv f h", "f"),
        ("true", "mv f h; sed -i 15s/.*/mine/ h", "f"),
    ],
)
def test_an_undone_hunk_stays_out_through_renames_and_later_edits(repo, in_the_turn, afterwards, path):
    repo.turn(f"sed -i '1s/.*/one/; 30s/.*/two/' f; {in_the_turn}")
    repo.turn(afterwards)
    repo.cowfs("undo", "1", path, "--hunk", "1", "--merge")
    repo.client.commit(1)
    assert committed_lines(repo, path) == ["two"]


def test_a_range_that_edits_a_file_again_leaves_out_the_hunk_undone_in_between(repo):
    repo.turn("sed -i '1s/.*/one/; 30s/.*/two/' f")
    repo.cowfs("undo", "1", "f", "--hunk", "1")
    repo.turn("sed -i 15s/.*/more/ f")
    repo.client.commit("1..2")
    assert committed_lines(repo) == ["more", "two"]
    assert repo.sh("git status -s") == ""


@pytest.mark.parametrize(
    "script",
    [
        "echo 1 >new; touch empty; git add -N new empty",
        "git mv f renamed; echo 1 >>renamed",
        "git rm -q g; mkdir g; echo 1 >g/inner",
        "echo 1 >>f; git add f; sed -i 1d f",
    ],
)
def test_the_index_follows_the_commit(repo, script):
    repo.cowfs("commit", repo.turn(script))
    assert repo.sh("git status -s; git fsck --strict --no-dangling") == ""


def test_a_staged_draft_stops_the_commit(repo):
    turn = repo.turn("echo draft >f; git add f; echo final >f")
    before = repo.tree()
    assert repo.json("commit", turn, status=3)["cause"] == "index"
    assert repo.tree() == before


def test_crlf_that_the_index_has_is_kept(ws):
    ws.sh("git init -q; printf 'a\\r\\nb\\r\\n' >f; git add f; git commit -qm 0")
    ws.sh("echo '* text=auto' >.gitattributes")
    ws.mount().cowfs("commit", ws.turn("sed -i s/b/c/ f; cp f new"))
    assert ws.sh("git cat-file -s HEAD:f; git cat-file -s HEAD:new; git status -s -uno") == "6\n4"


def test_a_sparse_partial_clone_fetches_nothing(ws):
    ws.sh(
        """git init -q $OUT/origin; cd $OUT/origin; mkdir in out; seq 30 >in/f; echo 2 >out/f
        git add -A; git commit -qm 0
        git config uploadpack.allowFilter true; cd -
        git clone -q --filter=blob:none --sparse file://$OUT/origin .; git sparse-checkout set in
        rm -r $OUT/origin
        sed -i 1d in/f; git add in/f"""
    )
    ws.mount().cowfs("commit", ws.turn("echo 31 >>in/f"))
    assert ws.sh("git ls-tree -r --name-only HEAD; git show HEAD:in/f | wc -l").split() == [
        "in/f",
        "out/f",
        "31",
    ]
    assert ws.sh("git status -s") == "M  in/f"


@pytest.mark.parametrize("edit", ["sed -i 1i{} f", "echo {} >>f"])
def test_a_rejected_file_stays_out_after_later_undos(repo, edit):
    repo.turn(edit.format("rejected") + "; echo 1 >kept")
    repo.cowfs("undo", "f")
    repo.turn(edit.format("tried"))
    for command in ("undo", "redo", "undo"):
        repo.cowfs(command)
    assert repo.client.commit(1)["paths"] == ["kept"]
    assert repo.sh("git status -s") == ""


@pytest.mark.parametrize("way_back", ["cowfs undo r1 f", "cowfs restore 1 --after f"])
def test_a_rejected_file_that_came_back_is_committed_whole(repo, way_back):
    repo.turn("sed -i 1iagain f g; echo 1 >kept")
    repo.cowfs("undo", "1", "f", "g")
    repo.sh(way_back)
    assert repo.client.commit(1)["paths"] == ["f", "kept"]
    assert committed_lines(repo) == ["again"]


def test_an_undone_hunk_of_a_new_file_stays_out(repo):
    repo.turn("seq 30 >new")
    repo.turn("sed -i '1s/.*/one/; 30s/.*/two/' new")
    repo.cowfs("undo", "2", "new", "--hunk", "1")
    repo.client.commit("1..2")
    assert committed_lines(repo, "new") == ["two"]
