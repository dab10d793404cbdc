import pytest


@pytest.fixture
def typed(ws):
    def run(line, fails=False, **params):
        reply = ws.client.call("command", {"line": line, "session": "agent", **params})
        assert reply["is_error"] == fails, reply["text"]
        return reply

    return run


@pytest.fixture(autouse=True)
def three_turns_and_another_sessions(ws, steps):
    ws.mount()
    steps("touch a", label="first")
    steps("touch b 'c c'", label="second")
    steps("touch d", "echo 1 > e", label="third")
    ws.client.call("end", {"session": "agent"})
    ws.turn("touch other", "not mine")


def test_every_form_undoes_what_it_names_and_redo_returns_it(ws, typed):
    before = ws.tree()
    assert "not mine" not in typed("")["text"]
    assert "not mine" in typed("list all")["text"]
    forms = {
        "undo": "a b c c other",
        " Undo  LAST\r\n": "a b c c other",
        "undo 2": "a d e other",
        "undo 1 3.1": "b c c e other",
        "undo turns 2": "a other",
        "undo steps 1": "a b c c d other",
        "undo file 'c c'": "a b d e other",
        "undo 3 file d": "a b c c e other",
    }
    for line, left in forms.items():
        typed(line.lower().replace("undo", "preview"))
        assert ws.tree() == before
        typed(line)
        assert ws.sh("echo *") == left, line
        typed("redo")
        assert ws.tree() == before
    another_sessions = typed("undo 4")
    typed(another_sessions["text"].split("`")[1].removeprefix("/cowfs"))
    assert ws.tree() == before


def test_a_mistyped_line_changes_nothing(ws, typed):
    before = ws.tree()
    for line in ("undoo", "undo steps", "undo steps 0", "undo 2 steps 1", "undo file", "undo 'a", "redo 2"):
        assert "`/undo help`" in typed(line, True, name="/undo", default="undo")["text"]
    typed("undo 99", True)
    assert ws.tree() == before


def test_a_person_may_force_over_a_conflict_but_only_the_plan_that_they_saw(ws, typed):
    ws.sh("echo 2 > e")
    assert "--force" in typed("undo", True)["text"]
    plan = typed("preview --force --patch")["report"]["plan"]
    ws.sh("echo 3 > e")
    typed(f"undo --force --expect {plan}", True)
    assert ws.sh("cat e") == "3"
    typed("undo --force")
    assert not (ws / "e").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("undo file 'c d'", 'no turn has changed "c d"\nhint: did you mean "c c"?'),
        ("preview file nowhere", 'no turn has changed "nowhere"'),
        ("undo file c c", "double quotes"),
        ("undo file it's", "double quotes"),
    ],
)
def test_a_mistyped_or_unquoted_path_gets_its_cause(ws, typed, line, cause):
    before = ws.tree()
    assert cause in typed(line, fails=True)["text"]
    assert ws.tree() == before
