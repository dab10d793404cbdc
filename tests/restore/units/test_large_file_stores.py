"""Git LFS, git-annex and DVC keep a file's contents outside git, where a commit only points to them."""

import pytest
from support.scenes import REPOSITORY, done, paths

LFS = """git init -q -b main; git lfs install --local; git lfs track '*.bin'; git add -A; git commit -qm start
git init -q --bare $OUT/remote; git remote add origin file://$OUT/remote; git push -q origin main"""
PRUNE = "git -c lfs.fetchrecentrefsdays=0 -c lfs.pruneoffsetdays=0 lfs prune"
# What `dvc add` does: the file moves into the cache under its MD5, and a copy and a pointer take its place.
DVC_ADD = """sum=$(md5sum <data | cut -c-32); mkdir -p .dvc/cache/files/md5/${sum::2}
mv data .dvc/cache/files/md5/${sum::2}/${sum:2}; cp .dvc/cache/files/md5/${sum::2}/${sum:2} data
echo "md5: $sum" >data.dvc; git add data.dvc; git commit -qm data"""
DVC_INIT = "mkdir .dvc; echo /cache >.dvc/.gitignore"


def commit(name, text):
    return f"echo {text} >{name}; git add {name}; git commit -qm {text}"


def lfs_objects(ws):
    return sorted(ws.sh("find .git/lfs/objects -type f -exec cat {} +").split())


def test_a_commit_that_stays_keeps_its_lfs_objects(ws):
    ws.sh(LFS)
    turn = ws.mount().turn(commit("a.bin", "agents"))
    ws.sh(commit("mine.txt", "mine"))
    done(ws.client.undo(turn))
    assert ws.sh("git checkout -q .; git lfs fsck >&2; cat a.bin") == "agents"


def test_a_branch_gets_back_just_the_pruned_objects_that_it_needs(ws):
    ws.sh(
        f"""{LFS}; git switch -qc junk; {commit("a.bin", "junk")}; git switch -qc feat main
        {commit("a.bin", "first")}; {commit("a.bin", "second")}; git switch -q main"""
    )
    turn = ws.mount().turn("git branch -D feat")
    ws.sh(f"git branch -D junk; {PRUNE}")
    assert lfs_objects(ws) == []
    done(ws.client.undo(turn))
    assert lfs_objects(ws) == ["first", "second"]
    assert ws.sh("git switch -q feat; cat a.bin") == "second"


@pytest.mark.parametrize("loss", ["git stash -q", "git reset -q --hard"])
def test_a_stash_or_an_index_gets_back_its_lfs_objects(ws, loss):
    ws.sh(f"{LFS}; echo staged >a.bin; git add a.bin")
    if "stash" in loss:
        ws.sh(loss)
    turn = ws.mount().turn("git stash clear" if "stash" in loss else loss)
    ws.sh(PRUNE)
    assert lfs_objects(ws) == []
    done(ws.client.undo(turn))
    assert lfs_objects(ws) == ["staged"]


@pytest.mark.parametrize("is_new_project", [False, True])
def test_a_commit_that_stays_keeps_its_dvc_objects(ws, is_new_project):
    ws.sh(f"echo /data >.gitignore; {REPOSITORY}; echo rows >data; {'' if is_new_project else DVC_INIT}")
    turn = ws.mount().turn(f"{DVC_INIT if is_new_project else ':'}; {DVC_ADD}")
    ws.sh(commit("mine.txt", "mine"))
    assert ".dvc/cache" in paths(done(ws.client.undo(turn))["notes"])
    assert ws.sh("cat data .dvc/cache/files/md5/*/*").split() == ["rows", "rows"]


@pytest.mark.parametrize("loss", ["rm data.dvc", "git switch -q main; git branch -qD feat"])
@pytest.mark.parametrize("is_same_turn", [False, True])
def test_a_pointer_that_returns_gets_back_the_objects_that_dvc_gc_removed(ws, loss, is_same_turn):
    cache, listing, member, junk = ".dvc/cache/files/md5", "a" * 32, "b" * 32, "c" * 32
    ws.sh(
        f"""{DVC_INIT}; {REPOSITORY}; git switch -qc feat; mkdir -p {cache}/{{aa,bb,cc}}
        echo '[{{"md5": "{member}", "relpath": "x"}}]' >{cache}/aa/{listing[2:]}.dir
        echo rows >{cache}/bb/{member[2:]}; echo junk >{cache}/cc/{junk[2:]}
        printf 'outs:\\n- md5: {listing}.dir\\n' >data.dvc; git add data.dvc; git commit -qm data"""
    )
    collect = f"rm -r {cache}/*"
    turn = ws.mount().turn(f"{loss}; {collect if is_same_turn else ':'}")
    ws.sh(":" if is_same_turn else collect)
    done(ws.client.undo(turn))
    assert ws.sh(f"ls {cache}/*/* | cut -d/ -f5").split() == ["aa", "bb", "cc"][: 2 + is_same_turn]
    assert ws.sh(f"cat {cache}/bb/*") == "rows"


def test_a_dvc_project_that_nothing_needs_goes_with_its_cache(ws):
    ws.sh(f"echo /data >.gitignore; {REPOSITORY}; echo rows >data")
    before = ws.mount().tree(skip=[".git"])
    done(ws.client.undo(ws.turn(f"{DVC_INIT}; {DVC_ADD}")))
    assert ws.tree(skip=[".git"]) == before


def test_dvcs_own_locks_are_no_conflict_but_an_experiment_is(ws):
    ws.sh(f"mkdir -p .dvc/tmp/exps; echo /tmp >.dvc/.gitignore; {REPOSITORY}")
    locks = "for name in lock rwlock rwlock.lock; do echo $$ >>.dvc/tmp/$name; done"
    turn = ws.mount().turn(f"{locks}; echo 1 >new")
    ws.sh(locks)
    done(ws.client.undo(turn))
    assert not (ws / "new").exists()
    turn = ws.turn("echo 1 >.dvc/tmp/exps/run; echo 1 >new")
    ws.sh("echo 2 >>.dvc/tmp/exps/run")
    ws.cowfs("undo", str(turn), status=4)


ANNEX = "git init -q -b main; git annex init -q; git commit -q --allow-empty -m start"


@pytest.mark.parametrize("is_older", [False, True])
def test_a_commit_that_stays_keeps_its_annexed_objects(ws, is_older):
    ws.sh(f"{ANNEX}; {'echo rows >data' if is_older else ''}")
    turn = ws.mount().turn(
        f"{':' if is_older else 'echo rows >data'}; git annex add -q data; git commit -qm data"
    )
    ws.sh(commit("mine.txt", "mine"))
    done(ws.client.undo(turn))
    if is_older:
        assert ws.sh("test ! -L data; cat data; echo changed >data") == "rows"
    assert ws.sh("git checkout -q .; git annex find --in here") == "data"
    assert ws.sh("git annex whereis data >&2; git annex fsck -q >&2; cat data") == "rows"


@pytest.mark.parametrize("unlock", [":", "git annex unlock -q data"])
def test_a_branch_gets_back_the_annexed_objects_that_were_dropped_as_unused(ws, unlock):
    ws.sh(
        f"""{ANNEX}; git switch -qc feat; echo rows >data; git annex add -q data; {unlock}
        git commit -qm data; git switch -q main"""
    )
    turn = ws.mount().turn("git branch -D feat")
    ws.sh("git annex unused -q; git annex dropunused -q --force all")
    assert ws.sh("find .git/annex/objects -type f") == ""
    done(ws.client.undo(turn))
    assert ws.sh("git switch -q feat; git annex whereis data >&2; cat data") == "rows"


def test_an_annexed_object_that_was_damaged_or_dropped_comes_back(ws):
    ws.sh(f"{ANNEX}; echo a >a; echo b >b; git annex add -q a b; git commit -qm data")
    turn = ws.mount().turn("chmod u+w a; echo damaged >a; git annex drop -q --force b")
    done(ws.client.undo(turn))
    assert ws.sh("git annex fsck -q >&2; cat a b").split() == ["a", "b"]


def test_a_dropped_object_is_listed_again_though_the_annex_branch_stays(ws):
    ws.sh(f"{ANNEX}; echo a >a_b.txt; git annex add -q a_b.txt; git commit -qm data")
    turn = ws.mount().turn("git annex drop -q --force a_b.txt")
    ws.sh("echo b >b; git annex add -q b")
    ws.client.undo(turn, expect=ws.client.undo(turn, dry_run=True)["plan"])
    ws.client.redo()
    assert ws.sh("git annex whereis a_b.txt >&2; git annex fsck -q >&2; cat a_b.txt") == "a"
