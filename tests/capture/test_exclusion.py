"""`exclude` leaves out what is made in a place, not what is carried there."""

import pytest
from support.scenes import texts

SOURCES = {"src/f": "a", "src/deep/g": "b"}


@pytest.fixture
def filled(ws):
    ws.sh("mkdir -p src/deep build; echo a >src/f; echo b >src/deep/g")
    return ws


@pytest.mark.parametrize(
    ("pattern", "script"),
    [
        ("build/", "mv src build/src; rm -rf build"),
        ("build/", "rmdir build; mv src build; echo x >build/f; rm -r build/deep"),
        (
            "build/",
            "mv src build/one; mv build/one/deep build/two; mkdir build/x; mv build/two build/x; rm -r build",
        ),
        ("build/*", "rmdir build; mv src build; rm -r build"),
        ("/out/deep/", "mv src out; rm -r out"),
    ],
)
def test_a_directory_moved_into_an_excluded_place_comes_back(filled, pattern, script):
    filled.mount("--exclude", pattern).turn(script)
    report = filled.client.undo()
    assert (report["conflicts"], report["failures"]) == ([], [])
    assert texts(filled) == SOURCES


def test_it_stays_protected_in_later_turns_and_mounts_but_new_files_are_not(filled):
    filled.mount("--exclude", "build/", "--exclude", "*.o").turn("echo o >src/old.o; mv src build/src")
    filled.unmount()
    filled.mount("--exclude", "build/", "--exclude", "*.o").turn("echo new >build/src/new")
    filled.turn("rm -r build")
    filled.client.restore(1)
    assert texts(filled) == SOURCES
