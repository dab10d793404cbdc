"""A conflict in a file that git ignores is left, and the rest goes back."""

import pytest
from support.scenes import REPOSITORY, done, paths, texts


@pytest.fixture
def project(ws):
    ws.sh(f"echo 0 | tee app tracked.log >other; {REPOSITORY}")
    ws.sh("printf '*.log\\n*.db\\nout/\\n' >.git/info/exclude")
    return ws.mount()


def test_the_rest_goes_back_and_force_takes_what_was_left(project):
    ws, before = project, texts(project)
    ws.turn("echo 1 >app; echo 1 >test.log; mkdir out; echo 1 >out/report")
    ws.sh("echo 2 >>test.log; echo 2 >out/report")
    report = ws.json("undo", status=4)
    assert (paths(report["left"]), report["conflicts"]) == (["out/report", "test.log"], [])
    assert texts(ws) == before | {"test.log": "1\n2", "out/report": "2"}
    done(ws.json("undo", "--force"))
    assert texts(ws) == before


@pytest.mark.parametrize(
    ("work", "later", "conflict"),
    [
        ("echo 1 >tracked.log", "echo 2 >tracked.log", "tracked.log"),
        ("mv other other.log", "echo 2 >other.log", "other.log"),
        ("sqlite3 a.db 'create table t(x)'", "sqlite3 a.db 'create table u(x)'", "a.db"),
    ],
    ids=["tracked", "moved to an ignored name", "in a unit"],
)
def test_other_conflicts_still_stop_the_restore(project, work, later, conflict):
    project.turn(f"echo 1 >app; {work}")
    project.sh(later)
    assert paths(project.json("undo", status=3)["conflicts"]) == [conflict]
    assert (project / "app").read_text() == "1\n"
