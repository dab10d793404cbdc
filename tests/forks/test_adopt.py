"""A fork's changes: `show --fork`, `diff --fork` and `adopt`."""

import os
import shlex
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import COWFS, eventually, manifest

from cowfs import CowfsError

REPOSITORY = "git init -qb main; echo 0 >f; echo 0 >g; git add .; git commit -qm first"
TREE = """
mkdir -p moved/inner gone/inner remade was_directory kept
for f in moved/{a,inner/b} gone/inner/c remade/{old,same} was_directory/d kept/e; do echo $f >$f; done
for f in edited renamed was_file mode linked touched; do echo $f >$f; done
ln linked other_name; ln -s edited link
"""
EVERY_KIND_OF_CHANGE = """
mv moved kept/there; echo more >>kept/there/a; rm -r gone remade was_directory was_file
mkdir remade was_file; echo remade/same >remade/same; echo new >remade/new; echo x >was_file/x
echo file >was_directory; echo more >>edited; mv renamed renamed2; chmod 700 mode kept
echo split >>linked; ln -sfn mode link; echo one >one; ln one two; mkfifo pipe; truncate -s 1M sparse
"""


def inside(ws, fork, script):
    with open(ws.out / "printed", "w+") as printed:
        assert ws.client.run_in_fork(fork, ["bash", "-ec", script], stdout=printed)["status"] == 0
    return (ws.out / "printed").read_text().strip()


def changes(result):
    return {change["path"]: change["kind"] for change in result["changes"]}


def test_adopting_gives_the_forks_tree_and_undo_takes_it_back(ws):
    ws.sh(TREE)
    before = ws.mount().tree()
    inside(ws, "a", EVERY_KIND_OF_CHANGE + "touch touched")
    ws.client.fork("b", parent="a")
    inside(
        ws, "b", f"mv kept/there/inner up; mv kept/there kept/here; rm one; ln two three; cp -a . {ws.out}/b"
    )
    shown = changes(ws.client.show(fork="b"))
    assert shown["up/b"] == shown["renamed2"] == "renamed"
    assert (shown["remade/old"], shown["mode"], shown["edited"]) == ("deleted", "metadata", "modified")
    assert not shown.keys() & {"touched", "remade/same", "other_name", "one"}
    assert ws.client.forks()["forks"][1]["changes"] == len(shown)
    report = ws.client.adopt("b")
    assert (report["outcome"], report["ref"]) == ("done", "1")
    assert ws.tree() == manifest(ws.out / "b")
    assert ws.client.adopt("b")["outcome"] == "nothing"
    ws.cowfs("undo")
    assert ws.tree() == before
    assert ws.client.check()["ok"]


@needs_root
def test_a_user_without_root_adopts_the_forks_tree(ws):
    ws.sh(TREE)
    with Namespace(ws, like_a_desktop(ws.out), prefix=as_user(ALICE)) as alice:
        subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", ws.root], check=True)
        before = manifest(ws.under)
        alice.mount()
        script = shlex.quote(f"{EVERY_KIND_OF_CHANGE} cp -a . {ws.out}/a")
        alice.sh(f"{COWFS} run --fork a -- sh -ec {script}; {COWFS} adopt a")
        assert manifest(ws.under) == manifest(ws.out / "a")
        alice.json("undo")
        assert manifest(ws.under) == before


def test_the_diff_applies_to_the_base_and_hides_secrets(ws):
    ws.sh("seq 9 >f; echo old >gone; echo PASSWORD=hunter2 >.env; cp -a . $OUT/copy")
    ws.mount()
    inside(ws, "a", "sed -i s/5/five/ f; rm gone; echo new >new")
    ws.sh("echo later >f")
    (ws.out / "patch").write_text(ws.cowfs("diff", "--fork", "a").stdout)
    assert ws.sh("git apply ../patch; ls; sed -n 5p f", ws.out / "copy").split() == ["f", "new", "five"]
    inside(ws, "b", "cp .env notes; echo TOKEN=swordfish >.env.local; cp .env.local more; echo b >new")
    for patch in (ws.client.diff(fork="b"), ws.client.adopt("b", dry_run=True, patch=True)):
        assert {file["path"] for file in patch["files"] if file.get("secret")} == {
            "notes",
            ".env.local",
            "more",
        }
        assert "hunter2" not in patch["patch"]
        assert "swordfish" not in patch["patch"]
    compared = ws.client.diff("fork:a..fork:b", ["f", "new"])["patch"]
    assert {"-five", "+later", "-new", "+b"} <= set(compared.splitlines())


@pytest.mark.parametrize(
    "script",
    [
        "mv .env notes; seq 99 >>notes",
        "mv .env notes; sed -i 1d notes",
        "mv .env notes; echo more >>notes; echo A=1 >.env",
        "mv .env readme; echo more >>readme",
        "mv once_secret notes; echo more >>notes",
    ],
)
def test_a_secret_that_was_renamed_and_edited_stays_hidden(ws, script):
    ws.sh("printf 'HOST=localhost\\nPASSWORD=hunter2\\n' >.env; printf hunter2 >a.key; echo about >readme")
    ws.mount().turn("mv a.key once_secret")
    inside(ws, "a", f"{script}; echo ordinary >new")
    ws.client.fork("b")
    previewed = ws.client.adopt("a", dry_run=True, patch=True)
    for patch in (ws.client.diff(fork="a"), ws.client.diff("fork:b..fork:a"), previewed):
        assert "hunter2" not in patch["patch"] and "+ordinary" in patch["patch"]
    assert "hunter2" in ws.client.diff("fork:b..fork:a", secrets=True)["patch"]
    ws.client.adopt("a")
    assert "hunter2" not in ws.client.diff()["patch"]


def test_a_file_that_was_renamed_and_edited_is_one_change_and_can_be_merged(ws):
    ws.sh("seq 20 >old; seq 30 50 >saved; seq 60 70 >gone; cp -a . $OUT/copy")
    ws.mount()
    script = "mv old new; echo 21 >>new; mv saved resaved; sed -i 1d resaved; rm gone; seq 80 90 >other"
    inside(ws, "a", f"{script}; cp -a . {ws.out}/a")
    kinds = {"new": "renamed", "resaved": "renamed", "gone": "deleted", "other": "added"}
    assert changes(ws.client.show(fork="a")) == kinds
    (ws.out / "patch").write_text(ws.cowfs("diff", "--fork", "a").stdout)
    ws.sh("git apply ../patch; diff -r . ../a", ws.out / "copy")
    ws.turn("sed -i 1s/1/first/ old")
    before = ws.tree()
    assert ws.client.adopt("a")["outcome"] == "conflict"
    assert ws.client.adopt("a", merge=True)["outcome"] == "done"
    assert ws.sh("ls; sed -n '1p;$p' new").split() == ["new", "other", "resaved", "first", "21"]
    ws.cowfs("undo")
    assert ws.tree() == before


def test_adopting_runs_on_restore_and_an_export_names_the_forks_that_it_lacks(ws):
    ws.mount("--on-restore", f"cat f >>{ws.out}/seen")
    inside(ws, "attempt", "echo 1 >f")
    ws.client.adopt("attempt", dry_run=True)
    ws.client.adopt("attempt")
    ws.client.adopt("attempt")
    assert (ws.out / "seen").read_text() == "1\n"
    assert "attempt" in ws.cowfs("export", ws.out / "archive").stderr
    assert ws.json("export", ws.out / "archive")["forks_left_out"] == ["attempt"]


def test_a_conflict_changes_nothing_until_it_is_resolved(ws):
    ws.sh("seq 20 >f; mkdir d; echo 0 >d/g")
    ws.mount()
    inside(ws, "a", "sed -i 1s/.*/first/ f; echo fork >new; echo 1 >d/g; mkdir -m 700 x; touch x/y x/z")
    ws.sh("sed -i 20s/.*/last/ f; echo mine >new; mv d e")
    before = ws.tree()
    assert [each["path"] for each in ws.json("adopt", "a", status=3)["conflicts"]] == ["f", "new"]
    assert ws.tree() == before
    ws.client.adopt("a", ["x/y"])
    assert ws.sh("stat -c %a x; ls x").split() == ["700", "y"]
    ws.cowfs("adopt", "a", "--merge", "--skip-conflicts", status=4)
    assert ws.sh("head -1 f; tail -1 f; cat new e/g").split() == ["first", "last", "mine", "1"]
    ws.client.adopt("a", ["new"], force=True)
    assert ws.sh("cat new") == "fork"
    ws.client.undo(count=3)
    assert ws.tree() == before


def test_commits_arrive_on_the_branch_or_on_one_of_their_own(ws):
    ws.sh(REPOSITORY)
    ws.mount()
    a = inside(ws, "a", "echo a >f; git commit -qam a; git gc -q; git rev-parse HEAD")
    b = inside(ws, "b", "echo b >g; git commit -qam b; git rev-parse HEAD")
    assert [(event["ref"], event["new"]) for event in ws.client.show(fork="a")["git"]] == [
        ("refs/heads/main", a)
    ]
    assert "main: 1 commit added" in ws.cowfs("adopt", "a").stdout
    assert ws.sh("git rev-parse HEAD; git status -s") == a
    assert "git merge fork-b" in ws.cowfs("adopt", "b", status=4).stdout
    assert ws.sh("git fsck --full >&2; git rev-parse main fork-b; cat f g").split() == [a, b, "a", "b"]
    ws.client.undo(count=2)
    assert ws.sh("git fsck --full >&2; git log --all --format=%s; git status -s") == "first"


def test_a_database_is_adopted_only_whole(ws):
    def execute(statement):
        with closing(sqlite3.connect(ws / "shop.db", isolation_level=None)) as database:
            return database.execute(statement).fetchall()

    execute("create table orders (id)")
    ws.mount()
    insert = "import sqlite3; sqlite3.connect('shop.db').executescript('insert into orders values (1)')"
    inside(ws, "a", f'python3 -c "{insert}"')
    execute("insert into orders values (2)")
    report = ws.client.adopt("a", merge=True)
    assert (report["outcome"], report["units"][0]["path"]) == ("conflict", "shop.db")
    assert ws.client.adopt("a", force=True)["outcome"] == "done"
    assert execute("select id from orders") == [(1,)]


def test_an_edit_with_no_record_is_not_passed_off_as_the_base(ws):
    ws.sh("echo base >f")
    ws.mount()
    inside(ws, "a", "echo fork >f")
    ws.unmount()
    ws.sh("echo mine >f")
    assert "-mine" not in ws.cowfs("diff", "--fork", "a", status=4).stdout
    ws.cowfs("adopt", "a", status=3)
    assert ws.sh("cat f") == "mine"


def test_a_fork_in_use_or_changed_since_the_preview_is_refused(ws):
    ws.mount()
    inside(ws, "a", "echo 1 >f")
    plan = ws.client.adopt("a", dry_run=True)["plan"]
    with ThreadPoolExecutor() as pool:
        pool.submit(
            inside, ws, "a", f"echo 2 >f; touch {ws.out}/on; until [ -e {ws.out}/off ]; do sleep .1; done"
        )
        try:
            eventually((ws.out / "on").exists, 60)
            assert "still running" in ws.cowfs("adopt", "a", status=3).stderr
        finally:
            (ws.out / "off").touch()
    with pytest.raises(CowfsError) as refusal:
        ws.client.adopt("a", expect=plan)
    assert refusal.value.code == "plan_changed"
    assert ws.tree() == {}


def test_an_adoption_that_a_crash_interrupts_is_taken_back(ws):
    ws.mount()
    inside(ws, "a", "seq 600 | xargs touch")
    daemon = ws.client.status()["pid"]
    with subprocess.Popen(["cowfs", "adopt", "a"], cwd=ws.path, stderr=subprocess.DEVNULL):
        eventually(lambda: os.listdir(ws.under), 60)
        os.kill(daemon, 9)
    ws.client.close()
    assert "run the adopt again" in ws.cowfs("log").stderr
    assert ws.tree() == {}
    assert ws.client.undo()["outcome"] == "nothing"


@pytest.mark.parametrize("disguise", ["cp .env backup", "mv .env backup"])
def test_comparing_two_forks_hides_what_the_workspace_knows_to_be_secret(ws, disguise):
    ws.sh("echo WORD=quincemedlar >.env")
    ws.mount().turn(disguise)
    for name in "ab":
        inside(ws, name, f"echo {name} >>backup")
    shown = ws.cowfs("diff", "fork:a..fork:b", status=None).stdout
    assert "backup" in shown and "quincemedlar" not in shown


def test_a_purge_keeps_what_a_forks_base_needs(ws):
    ws.sh("echo old >f")
    ws.mount().turn("echo work >>f")
    ws.cowfs("fork", "keep")
    ws.client.undo()
    said = ws.cowfs("quarantine", "purge", "--all").stdout
    assert "fork keep needs it" in said and "discard keep` releases" in said
    assert inside(ws, "keep", "cat f") == "old\nwork"
    ws.cowfs("discard", "keep")
    assert ws.client.purge(all=True)["purged"] == 1


@pytest.mark.parametrize(
    ("unrecorded", "path"), [("rm f", "f"), ("mv f g", "f"), ("mv src old; mv other src", "src/x")]
)
def test_a_file_that_was_moved_or_removed_while_unmounted_is_a_conflict(ws, unrecorded, path):
    ws.sh("mkdir src other; echo 0 | tee f src/x; echo mine >other/x; sleep 0.05")
    inside(ws.mount(), "a", "echo fork | tee -a f src/x")
    ws.unmount()
    ws.sh(f"sleep 0.05; {unrecorded}")
    before = manifest(ws.path)
    assert [each["path"] for each in ws.json("adopt", "a", status=3)["conflicts"]] == [path]
    assert manifest(ws.path) == before
    ws.cowfs("adopt", "a", "--force")
    assert ws.sh("cat f src/x").split() == ["0", "fork"] * 2


def test_other_unrecorded_changes_in_a_directory_do_not_stop_an_adoption(ws):
    ws.sh("mkdir src; echo 0 | tee f src/x src/mine")
    inside(ws.mount(), "a", "echo fork | tee -a src/x src/new; mv f renamed")
    ws.client.fork("b", parent="a")
    inside(ws, "b", "echo more >>src/new")
    ws.unmount()
    ws.sh("sleep 0.05; sed -i s/0/1/ src/mine; touch top")
    ws.cowfs("adopt", "b")
    assert ws.sh("cat renamed src/{x,new,mine}").split() == ["0", "0", "fork", "fork", "more", "1"]


def test_the_advice_for_joining_a_forks_commits_works(ws):
    ws.sh(REPOSITORY)
    inside(ws.mount(), "a", "echo fork | tee -a f new; git add .; git commit -qm theirs")
    ws.turn("echo 1 >g; git commit -qam mine")
    assert "once you have committed" in ws.cowfs("adopt", "a", status=4).stdout
    ws.sh("cowfs commit last; git merge -q --no-edit fork-a")
    assert {"mine", "theirs"} < set(ws.sh("git log --format=%s").splitlines())
    assert ws.sh("git status -s; cat f g").split() == ["0", "fork", "1"]


def test_a_hook_that_a_fork_planted_is_named_before_it_is_adopted(ws):
    ws.sh(REPOSITORY)
    inside(ws.mount(), "a", "echo true >.git/hooks/pre-commit")
    for command in (["show", "--fork", "a"], ["adopt", "a", "--dry-run"]):
        assert "hook" in (said := ws.cowfs(*command).stdout) and ".git/hooks/pre-commit" in said


@pytest.mark.parametrize("is_a_root", [False, True])
def test_a_fork_of_a_linked_worktree_never_moves_its_branch(ws, is_a_root):
    ws.sh(f"mkdir main; cd main; {REPOSITORY}; git worktree add -q {ws.path}", cwd=ws.out)
    ws.mount(*["--also", ws.out / "main/.git"] * is_a_root)
    script = "git log --format=%s; echo 1 >f; git commit -qam attempt"
    ran = ws.cowfs("run", "--fork", "a", "--", "sh", "-c", script, status=0 if is_a_root else 128)
    assert ran.stdout == "first\n"
    assert (f"--also {ws.out}/main/.git" in ran.stderr) != is_a_root
    assert ws.sh("git log --format=%s; git status -s") == "first"
    ws.unmount()
