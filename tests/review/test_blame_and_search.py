"""blame, versions, searches, ranges and renames."""

import subprocess

import pytest

from cowfs import CowfsError


def blamed(ws, path, *ref):
    return [(line["text"], line["ref"]) for line in ws.client.blame(path, *ref)["lines"]]


def turns(ws, *paths, **options):
    return [turn["id"] for turn in ws.client.log(paths, **options)["turns"]]


def test_blame_follows_every_way_of_saving_and_moving(ws):
    ws.sh("mkdir d; echo old >d/f")
    ws.mount()
    for script in (
        "echo append >>d/f",
        "sed -i '$a sed' d/f",
        "sed -i.bak '$a backup' d/f",
        "mv d e",
        "text=$(cat e/f); rm e/f; printf '%s\\nremade\\n' \"$text\" >e/f",
        "echo other >g; mv e/f g",
        "cp g tmp; printf linked >>tmp; rm g; ln tmp g; rm tmp; chmod 600 g",
    ):
        ws.turn(script, "label")
    expected = [("old", None), ("append", "1.1"), ("sed", "2.1"), ("backup", "3.1"), ("remade", "5.1")]
    assert blamed(ws, "g") == [*expected, ("linked", "7.1")]
    assert blamed(ws, "d/f", 3) == expected[:4]
    line = ws.client.blame("g")["lines"][1]
    assert (line["path"], line["label"], line["session"], line["number"]) == ("d/f", "label", "default", 2)
    assert turns(ws, "g") == [7, 6, 5, 4, 3, 2, 1]
    versions = ws.client.versions("g")["versions"]
    texts = [ws.client.cat(each["ref"], each["path"], after=each["after"]) for each in versions]
    assert [len(text.split()) for text in texts] == [6, 5, 5, 4, 3, 2, 1]
    ws.unmount()
    assert [row.split()[0] for row in ws.cowfs("blame", "g").stdout.splitlines()][:2] == ["-", "1.1"]


def test_blame_gives_restored_lines_to_their_writer_and_unrecorded_ones_to_nobody(ws):
    ws.mount().turn("printf 'a\\n\\nb\\n' >f")
    ws.turn("printf '\\nc\\n' >>f")
    ws.turn("echo b >f")
    ws.client.undo()
    ws.turn("rm f")
    assert ws.client.versions("f")["versions"][0]["kind"] == "deleted"
    ws.client.undo()
    ws.unmount()
    ws.sh("echo unseen >>f")
    ws.mount().turn("echo d >>f")
    refs = ["1.1", "1.1", "1.1", "2.1", "2.1", None, "5.1"]
    assert [ref for _, ref in blamed(ws, "f")] == refs
    assert "nothing was recording" in ws.client.blame("f")["lines"][5]["why"]


def test_blame_refuses_what_has_no_lines_and_forgets_what_expired(ws):
    ws.mount("--keep-turns", "1").turn("mkdir d; printf 'a\\0' >binary; echo K=1 >.env; echo 1 >f")
    ws.turn("echo 2 >>f")
    ws.client.gc()
    assert blamed(ws, "f") == [("1", None), ("2", "2.1")]
    for path, cause in (("d", "directory"), (".", "directory"), ("binary", "binary"), ("no", "not exist")):
        assert cause in ws.cowfs("blame", path, status=1).stderr
    assert "K=1" not in ws.cowfs("blame", ".env", status=1).stdout
    assert "K=1" in ws.cowfs("blame", ".env", "--secrets").stdout
    assert "is a directory" in ws.cowfs("cat", 2, ".", status=1).stderr


def test_a_search_finds_the_turns_that_added_or_removed_text(ws):
    ws.sh("head -c 1000000 /dev/zero | tr '\\0' x >large")
    ws.mount()
    for script in (
        "echo 'a needle' >f",
        "echo hay >>f",
        "mv f g",
        "printf needle | dd of=large bs=1 seek=131069 conv=notrunc",
        "printf y | dd of=large bs=1 seek=131100 conv=notrunc",
        "echo hay >h; mv h g",
        "truncate -s 131074 large",
    ):
        ws.turn(script)
    assert turns(ws, search="needle") == [7, 6, 4, 1]
    assert turns(ws, "large", search="needle", n=1) == [7]
    assert turns(ws, search="Needle") == []
    with ws.client.turn():
        for script in ("echo brief >b", "touch other", "rm b"):
            with ws.client.step():
                ws.sh(script)
    [turn] = ws.client.log(search="brief", steps=True, patch=True)["turns"]
    assert [step["id"] for step in turn["steps"]] == ["8.1", "8.3"] and "+brief" in turn["steps"][0]["patch"]
    assert "+a needle" in ws.cowfs("log", "-p", "-S", "a needle").stdout.splitlines()


def test_ranges_are_one_patch_and_can_be_undone(ws):
    ws.sh("seq 3 >f")
    ws.mount().turn("sed -i 1s/.*/one/ f")
    ws.client.checkpoint("middle")
    ws.turn("sed -i 2s/.*/two/ f; touch n")
    ws.turn("sed -i 3s/.*/three/ f; rm n")

    def added(ref):
        return [
            line[1:]
            for line in ws.client.diff(ref)["patch"].splitlines()
            if line[0] == "+" and line[1] != "+"
        ]

    assert added("2..3") == added("2..") == added("middle..3") == added("2.1..last") == ["two", "three"]
    assert added("..2") == ["one", "two"] and added("1..middle") == ["one"]
    assert (ws.client.cat("2..3", "f"), ws.client.show("2..3")["turns"]) == (b"one\n2\n3\n", [2, 3])
    assert "`2..3`" in ws.cowfs("diff", "3..2", status=2).stderr
    for second in ("3", "middle"):
        assert f"1..{second}" in ws.cowfs("diff", 1, second, status=2).stderr
    ws.client.undo("2..3")
    assert ws.sh("xargs <f") == "one 2 3"
    ws.turn("touch 3")
    assert "b/3" in ws.cowfs("diff", 4, 3).stdout


def test_a_diff_holds_only_its_own_agents_lines_or_says_so(ws):
    ws.sh("seq 5 | tee apart tangled")
    ws.mount()

    def turn(session, script):
        ws.client.call("begin", {"session": session})
        ws.sh(script)
        ws.client.call("end", {"session": session})

    turn("a", "echo a1 >>apart; echo a1 >>tangled")
    turn("b", "sed -i '1d; $a b' apart; echo b >>tangled; chmod 755 apart")
    turn("a", "echo a2 >>apart; sed -i s/b/a2/ tangled")
    done = ws.cowfs("diff", "--session", "a", "apart")
    assert [line for line in done.stdout.splitlines() if line[0] in "+-"][2:] == ["+a1", "+a2"]
    assert "mode" not in done.stdout and not done.stderr
    assert "cannot be set apart" in ws.cowfs("diff", "--session", "a").stderr
    assert ["shared" in file for file in ws.client.diff("session:a")["files"]] == [False, True]
    assert not any("shared" in file for file in ws.client.diff("1..3")["files"])
    assert turns(ws, search="b\n", session="b") == [2]
    with pytest.raises(CowfsError, match="no turn of session"):
        ws.client.diff(session="c")


def test_renames_and_modes_are_listed_as_they_happened(ws):
    ws.sh("mkdir d; echo 0 | tee d/f d/g; echo a >a; echo b >b; seq 3 >s; cp -a . $OUT/copy")
    ws.mount()

    def listed(script, *paths):
        turn = ws.turn(script)
        subprocess.run(
            ["git", "apply"], cwd=ws.out / "copy", input=ws.client.diff(turn)["patch"].encode(), check=True
        )
        shown = ws.client.show(turn, paths)["changes"]
        return [
            (each["kind"], each.get("from"), each["path"], *["replaced"] * ("replaced" in each))
            for each in shown
        ]

    assert listed("mv a b") == [("renamed", "a", "b", "replaced")]
    assert ws.client.diff(1, ["b"])["files"][-1]["from"] == "a" and ws.client.cat(1, "b") == b"b\n"
    moved = [("modified", "d/f", "e/f"), ("renamed", "d/g", "e/g")]
    assert listed("mv d e; echo 1 >>e/f", "e/f", "e/g", "e/none") == moved
    assert "rename from d/g" in ws.client.diff(2, ["e/g"])["patch"]
    assert listed("sed -i.bak s/1/x/ s") == [("modified", None, "s"), ("added", None, "s.bak")]
    assert listed("sed -i.bak s/2/y/ s") == [("modified", None, "s"), ("modified", None, "s.bak")]
    assert ws.client.log(n=1)["turns"][0]["counts"] == {"added": 0, "modified": 2, "deleted": 0}
    assert ws.client.log(["s"], n=1)["turns"][0]["counts"] == {"added": 0, "modified": 1, "deleted": 0}
    ws.turn("chmod 777 s")
    for entry in (*ws.client.show()["changes"], *ws.client.diff()["files"]):
        assert (entry["old_mode"], entry["new_mode"]) == ("644", "777")
    ws.sh("diff -r . $OUT/copy")


def test_hunks_reach_one_line_of_a_large_file(ws):
    ws.sh("seq 1500000 >large")
    ws.mount().turn("sed -i 's/^700000$/changed/' large; printf end >new")
    large, new = ws.client.diff(hunks=True, max_bytes=1000)["files"]
    [hunk] = large["hunks"]
    assert (hunk["old_start"], hunk["old_lines"], hunk["lines"][3:5]) == (699997, 7, ["-700000", "+changed"])
    assert new["hunks"][0]["lines"] == ["+end", "\\ No newline at end of file"]


def test_what_is_ignored_is_what_git_ignores(ws):
    paths = "a.o keep.o forced.o build/x sub/b.o sub/local sub/deep/local top sub/top"
    paths += " private global lib/dir/c.o crlf"
    ws.sh(
        """git init -q; mkdir -p build sub/deep lib/dir ~/.config/git; touch forced.o; git add forced.o
        printf '\\xef\\xbb\\xbf*.o\\n!keep.o\\nbuild/\\n!build/x\\n/top\\ncrlf\\r\\n' >.gitignore
        echo '!dir/' >lib/.gitignore
        printf '!b.o\\n/local\\n' >sub/.gitignore; echo private >>.git/info/exclude
        echo global >excludes; ln -s $PWD/excludes ~/.config/git/ignore"""
    )
    ws.mount().turn(f"echo 1 | tee {paths} .git/description")
    ws.turn("echo 2 >a.o")
    kept = sorted(set(paths.split()) - set(ws.sh(f"git check-ignore {paths}").split()))
    assert len(kept) == 5
    assert [change["path"] for change in ws.client.show(1, no_ignored=True)["changes"]] == kept
    assert [file["path"] for file in ws.json("diff", 1, "--no-ignored")["files"]] == kept
    assert turns(ws, no_ignored=True) == [1]


def test_restore_after_and_redo_all(ws):
    ws.mount().turn("touch old")
    ws.client.undo()
    for number in (2, 3, 4):
        ws.turn(f"echo {number} >>f")
    ws.client.undo()
    ws.cowfs("restore", 2, "--after")
    assert ws.sh("cat f") == "2"
    ws.client.undo()
    ws.client.redo()
    ws.client.undo()
    ws.cowfs("redo", "--all")
    assert ws.sh("ls; xargs <f") == "f\n2 3 4"
    assert [turn["undone"] for turn in ws.client.log()["turns"]] == [False, False, False, True]
    assert ws.client.redo(all=True)["outcome"] == "nothing"
