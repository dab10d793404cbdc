"""`show` names what a turn destroyed that git cannot bring back."""

import pytest

from cowfs.text.stakes import sentences

COMMIT = "git add -A; git -c user.name=a -c user.email=a@b commit -qm"


@pytest.fixture
def project(ws):
    ws.sh(
        "git init -q -b main; mkdir data target; printf 'data\\ntarget\\n' > .gitignore; echo rows > data/db"
    )
    ws.sh("echo tag > target/CACHEDIR.TAG; echo built > target/app; echo 1 > clean; echo 2 > dirty")
    ws.sh(f"{COMMIT} one; echo 3 > more; {COMMIT} two; echo mine >> dirty; echo idea > notes; touch more")
    return ws.mount()


def only_copies(ws, ref=None):
    return {each["path"]: each["kind"] for each in ws.client.show(ref)["only_copies"]}


def test_only_originals_that_git_lacks_are_named(project):
    project.turn("echo generated > made")
    project.turn("rm -r data target clean more made; echo x > dirty; echo appended >> notes")
    assert only_copies(project) == {"data/db": "deleted", "dirty": "overwritten"}
    assert sentences(project.client.show()) == [
        "deleted 1 file that is not in git: data/db",
        "overwrote 1 file whose contents were not in git: dirty",
    ]
    project.client.undo()
    assert sentences(project.client.show(2)) == []


def test_what_git_stashed_or_a_tool_can_rebuild_raises_no_alarm(project):
    project.turn("rm target/app")
    project.turn("rm -r target; git -c user.name=a -c user.email=a@b stash -qu")
    assert only_copies(project, 1) == only_copies(project, 2) == {}


def test_a_reset_and_a_new_hook_are_named(project):
    project.turn("git reset -q --hard HEAD~; echo true > .git/hooks/pre-commit; mv clean notes")
    shown = project.client.show()
    assert only_copies(project) == {"dirty": "overwritten", "notes": "overwritten"}
    assert [event["dropped"] for event in shown["dropped_commits"]] == [1]
    assert shown["git_settings"] == [".git/hooks/pre-commit"]


def test_deleting_the_repository_too_leaves_no_other_copy(project):
    project.turn("rm -rf .git clean")
    assert only_copies(project) == {"clean": "deleted"}
    assert [event["text"] for event in project.client.show()["dropped_commits"]] == ["repository: deleted"]
