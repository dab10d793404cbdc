import pytest

from cowfs.text.rebuildable import rebuildable_tree

MARKER_FILES = {b"target/CACHEDIR.TAG", b"env/pyvenv.cfg", b"env/CACHEDIR.TAG", b"tool/pyvenv.cfg"}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (b"web/node_modules/a/node_modules/b.js", (b"web/node_modules", True)),
        (b"node_modules/", (b"node_modules", True)),
        (b".venv/lib/__pycache__/a.pyc", (b".venv", True)),
        (b"env/bin/python", (b"env", True)),
        (b"src/__pycache__/a.pyc", (b"src/__pycache__", False)),
        (b"target/debug/app", (b"target", False)),
        (b"tool/lib/a.py", (b"tool", True)),
        (b"tool/main.py", None),
        (b"node_modules", None),
        (b"Lib/venv/__init__.py", None),
        (b"other/target/notes", None),
        (b"../home/.gradle/gradle.properties", None),
        (b".git/objects/ab/cd", None),
        (b"data/set.csv", None),
    ],
)
def test_only_what_a_tool_makes_is_rebuildable(path, expected):
    assert rebuildable_tree(path, lambda directory, name: directory + b"/" + name in MARKER_FILES) == expected
