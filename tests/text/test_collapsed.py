import pytest

from cowfs.text.collapsed import collapsed_root


@pytest.mark.parametrize(
    ("path", "collapsed"),
    [
        (b".git", b".git"),
        (b"sub/.git/objects/ab", b"sub/.git"),
        (b"web/node_modules/a/node_modules/b/.git/HEAD", b"web/node_modules"),
        (b".venv/lib/python3/site-packages/\xff", b".venv"),
        (b".gitignore", None),
        (b".github/workflows/ci.yml", None),
        (b"my_node_modules/a", None),
        (b"", None),
    ],
)
def test_collapsed_root(path, collapsed):
    assert collapsed_root(path) == collapsed
