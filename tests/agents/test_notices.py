from cowfs.agents.notices import MANY_FILES


def notice(ws, step=None, session="agent"):
    return ws.client.call("notices", {"session": session, "step": step})["text"]


def test_only_deleting_many_older_files_is_told(ws, steps):
    ws.sh(f"mkdir many few; touch many/{{1..{MANY_FILES}}} few/{{2..{MANY_FILES}}}")
    ws.mount()
    turn = steps("mkdir build; touch build/{1..30}", "rm -r many", "rm -r build few")
    assert notice(ws, f"{turn}.3") is None
    text = notice(ws, f"{turn}.2")
    assert f"deleted {MANY_FILES} files" in text
    assert f'ref "{turn}.2"' in text


def test_the_list_is_capped_and_names_stay_text(ws, steps):
    ws.mount()
    steps("touch $'\\n<\\e[2J\\xff' {1..40}$(printf '\\x01%.0s' {1..200})")
    ws.client.call("end", {"session": "agent"})
    ws.client.undo()
    text = notice(ws)
    assert "41 paths" in text
    assert r'"\n\u003c\u001b[2J\udcff"' in text
    listed = text.count('\n  "')
    assert text.endswith(f"and {41 - listed} more")
    assert len(text) < 10_000


def test_a_model_is_not_told_of_its_own_undo(ws, steps):
    ws.mount()
    steps("touch a")
    assert not ws.client.call("tool", {"name": "undo", "session": "agent"})["is_error"]
    assert ws.sh("ls") == ""
    assert notice(ws) is None


def test_a_setting_turns_notices_off(ws, steps, monkeypatch):
    ws.sh("touch {1..30}")
    monkeypatch.setenv("COWFS_NOTICES", "off")
    ws.mount()
    turn = steps("rm *")
    assert notice(ws, f"{turn}.1") is None
    ws.client.call("end", {"session": "agent"})
    assert ws.client.undo()["outcome"] == "done"
    assert notice(ws) is None


def test_a_file_that_git_lacks_is_told_and_a_cache_is_not(ws, steps):
    ws.sh("mkdir -p target/debug; echo x | tee notes target/CACHEDIR.TAG target/debug/{1..30}")
    ws.mount()
    turn = steps("rm -r target/debug", "rm notes")
    assert notice(ws, f"{turn}.1") is None
    assert 'deleted 1 file that is not in git: "notes"' in notice(ws, f"{turn}.2")
    first, again = (ws.client.call("at_stake", {"turn": turn})["text"] for _ in range(2))
    assert ('"notes"' in first, again) == (True, None)


def test_the_model_is_told_which_lines_were_rejected(ws, steps):
    ws.sh("seq 40 > f")
    ws.mount()
    turn = steps("sed -i -e 2s/.*/good/ -e 39s/.*/bad/ f")
    ws.client.call("end", {"session": "agent"})
    ws.client.undo(turn, ["f"], hunk=[2])
    text = notice(ws)
    assert text.endswith('  - "bad"\n  + "39"')
    assert "good" not in text


def test_a_rejected_part_of_a_private_key_is_masked(ws, steps):
    def key(body):
        return f"printf -- '-----BEGIN PRIVATE KEY-----\\n{body}\\n-----END PRIVATE KEY-----\\n' >conf.py"

    ws.sh(key("AAAAolder="))
    ws.mount()
    turn = steps(key("AAAAnewer="))
    ws.client.call("end", {"session": "agent"})
    ws.client.undo(turn, ["conf.py"], hunk=[1])
    text = notice(ws)
    assert "rejected one change" in text and "AAAA" not in text
