"""log, show, diff and cat tell what happened, and say what they leave out."""

import os
import subprocess

from support.scenes import REPOSITORY, configure, done, kinds, paths, refused, stored_bytes, texts
from workspaces import manifest


def git_apply(patch, directory):
    subprocess.run(["git", "apply"], input=os.fsencode(patch), cwd=directory, check=True)


def test_show_gives_net_changes_and_log_finds_them(ws):
    ws.sh(r"mkdir d; echo a | tee saved gone old mode same d/f $'\xff'")
    first = ws.mount().turn(
        r"sed -i s/a/b/ saved; rm gone $'\xff'; mv old new; chmod +x mode; echo a >same; touch made t; rm t",
        "mixed",
    )
    shown = ws.client.show()
    assert {path: kind for path, kind in kinds(shown).items() if path != "same"} == {
        "saved": "modified",
        "gone": "deleted",
        "\udcff": "deleted",
        "new": "renamed",
        "mode": "metadata",
        "made": "added",
    }
    assert kinds(shown).get("same") in (None, "metadata")
    assert [change["from"] for change in shown["changes"] if "from" in change] == ["old"]
    second, third = ws.turn("echo b >d/f"), ws.turn("mv d e")
    assert kinds(ws.client.show(third)) == {"e": "renamed"}
    assert kinds(ws.client.show(second)) == {"d/f": "modified"}
    assert [turn["id"] for turn in ws.client.log(["saved"])["turns"]] == [first]
    assert second in [turn["id"] for turn in ws.client.log(["d"])["turns"]]
    page = ws.client.log(n=2)
    assert ([turn["id"] for turn in page["turns"]], page["more"]) == ([third, second], True)
    (oldest,) = ws.client.log(before=second)["turns"]
    assert (oldest["label"], oldest["counts"]["added"], oldest["counts"]["deleted"]) == ("mixed", 1, 2)


def test_the_diff_applies_whatever_happened_later(ws):
    ws.sh(r"""mkdir -p d/s; seq 9 | tee f g old d/a d/s/b $'\xff x' to-link; printf 'no newline' >h
        head -c 5000 /dev/urandom >binary; ln -s f link; cp -a . $OUT/start""")
    turn = ws.mount().turn(r"""sed -i 3d f; chmod +x f; rm g; : >empty; printf '\xe9\r\n' >>h
        mv old new; echo 10 >>new
        touch d/n; mv d e; echo 10 >>e/a
        echo x 1<>binary; ln -sf h link; ln -sf f to-link; echo 10 >>$'\xff x'""")
    after, patch = ws.tree(), ws.client.diff()["patch"]
    ws.sh("cp -a $OUT/start $OUT/copy; cp -a . $OUT/after")
    git_apply(patch, ws.out / "copy")
    assert manifest(ws.out / "copy") == after
    git_apply(ws.client.undo(dry_run=True, patch=True)["patch"], ws.out / "after")
    assert manifest(ws.out / "after") == manifest(ws.out / "start")
    ws.turn("echo later | tee -a f new e/a e/s/b; rm h binary; mv e z")
    assert ws.client.diff(turn)["patch"] == patch
    done(ws.client.restore(turn))
    assert ws.client.diff(turn)["patch"] == patch

    pages, offset = [], 0
    while offset is not None:
        page = ws.client.diff(turn, offset=offset, limit=3)
        pages.append(page["patch"])
        offset = page["next"]
    assert (len(pages) > 2, "".join(pages)) == (True, patch)
    (stat,) = ws.client.diff(turn, ["f"], stat=True)["files"]
    assert (stat["added"], stat["removed"]) == (0, 1)


def test_cat_gives_a_file_as_it_was_even_if_that_turn_left_it_alone(ws):
    ws.sh("mkdir d; echo 0 | tee d/f untouched; head -c 5M /dev/urandom >big; cp big $OUT")
    first = ws.mount().turn("echo x 1<>big")
    second = ws.turn("echo 1 >d/f; mv d e; rm big")
    assert ws.client.cat(first, "d/f") == ws.client.cat(first, "untouched") == b"0\n"
    assert ws.client.cat(second, "e/f", after=True) == b"1\n"
    assert ws.client.cat(first, "big") == (ws.out / "big").read_bytes()
    with refused("no_such_path"):
        ws.client.cat(first, "e/f")


def test_summaries_collapse_git_and_dependency_trees(ws):
    ws.mount().turn(f"echo a >f; {REPOSITORY}; mkdir -p node_modules/x; echo 1 >node_modules/x/i.js")
    shown = ws.client.show(fold=True)
    assert (kinds(shown), paths(shown["folded"])) == ({"f": "added"}, [".git", "node_modules"])
    assert "node_modules/x/i.js" in kinds(ws.client.show(None, ["node_modules"], fold=True))
    git_apply(ws.client.diff()["patch"], ws.out)
    assert sorted(os.listdir(ws.out)) == ["f", "node_modules"]


def test_secrets_are_restorable_but_stay_out_of_diffs(ws):
    ws.sh("mkdir d; echo hunter1 | tee .env d/tls.pem a.key b.key")
    before = ws.mount().tree()
    ws.turn(
        """echo hunter2 >.env; rm d/tls.pem; sed -i s/1/2/ b.key; echo shown >f
        mv a.key plain; echo more >>plain"""
    )
    for result in (ws.client.diff(), ws.client.undo(dry_run=True, patch=True)):
        assert "hunter" not in str(result)
        assert "shown\n" in result["patch"]
        assert sum("omitted" in file for file in result["files"]) == 4
    assert "-hunter1\n+hunter2\n" in ws.client.diff(secrets=True)["patch"]
    assert done(ws.client.undo())["coverage"] == "full"
    assert ws.tree() == before


def test_a_setting_records_only_the_event_for_secrets(ws):
    configure(ws, 'secret_patterns = ["*.token"]\nsecret_contents = "skip"\n')
    secret = os.urandom(3000)
    for name in ("a.token", "b.token"):
        (ws / name).write_bytes(secret)
    ws.sh("echo 0 >.env")
    ws.mount().turn("echo 1 | tee a.token .env; rm b.token")
    shown = ws.client.show()
    assert (shown["coverage"], sorted(kinds(shown))) == ("partial", [".env", "a.token", "b.token"])
    assert ws.client.undo()["coverage"] == "partial"
    assert texts(ws) == {"a.token": "1", ".env": "0"}
    assert secret[1000:1032] not in stored_bytes(ws)


def test_excluded_paths_are_gaps(ws):
    ws.sh("mkdir cache; echo 0 | tee cache/x cache/y f moved a.log keep.log")
    ws.mount("--exclude", "cache/", "--exclude", "*.log", "--exclude", "!keep.log")
    ws.turn("echo 1 | tee f cache/x keep.log; rm a.log")
    (gap,) = ws.client.show()["gaps"]
    assert ("exclu" in gap["reason"], sorted(gap["paths"])) == (True, ["a.log", "cache/x"])
    report = ws.json("undo", status=4)
    assert (report["coverage"], len(report["gaps"])) == ("partial", 1)
    assert texts(ws) == {"cache/x": "1", "cache/y": "0", "f": "0", "moved": "0", "keep.log": "0"}
    assert ws.client.show(ws.turn("echo 2 >cache/x"))["coverage"] == "none"

    crossing = ws.turn("mv moved cache/m; echo 1 >cache/m; rm cache/m; mv cache/y out")
    ws.client.undo(crossing)
    assert texts(ws)["moved"] == "0"
    assert "0" in (texts(ws).get("cache/y"), texts(ws).get("out"))


def test_a_size_limit_is_a_gap_and_never_means_absence(ws):
    configure(ws, 'max_file_size = "1K"')
    ws.sh("seq 999 | tee big replaced renamed; echo 0 >small")
    ws.mount().turn("echo 1 | tee big small new; mv new replaced; mv renamed elsewhere")
    shown = ws.client.show()
    assert (shown["coverage"], sorted(shown["gaps"][0]["paths"])) == ("partial", ["big", "replaced"])
    with refused("unavailable"):
        ws.client.cat("last", "big")
    assert ws.client.undo()["outcome"] == "partial"
    assert texts(ws) == {"big": "1", "replaced": "1", "small": "0", "renamed": ws.sh("seq 999")}
