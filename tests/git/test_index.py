import subprocess

import pytest

from cowfs.git.index import same_entries


@pytest.fixture(params=[("sha1", 2), ("sha1", 4), ("sha256", 2), ("sha256", 4)], ids=str)
def index_after(root, request):
    def run(script):
        subprocess.run(["bash", "-ec", script], cwd=root, check=True)
        return (root / ".git/index").read_bytes()

    algorithm, version = request.param
    run(f"""git init -q --object-format={algorithm}; mkdir d
        for f in a d/{"long" * 50} d/m z; do echo "$f" >"$f"; done
        git add .; git commit -qm start; git update-index --index-version {version}""")
    return run


def test_a_refresh_is_no_change(index_after):
    before = index_after("touch n; git add -N n")
    for script in ("touch -d 2001-01-01 a d/m; git status", "git update-index --untracked-cache; git status"):
        after = index_after(script)
        assert after != before
        assert same_entries(before, after)


def test_whatever_is_staged_is_a_change(index_after):
    before = index_after(":")
    for script in (
        "echo b >a; git add a",
        "git update-index --chmod=+x z",
        "git mv d/m d/n",
        "git update-index --assume-unchanged a",
        "git update-index --skip-worktree z",
        "git rm -q --cached d/n",
    ):
        after = index_after(script)
        assert not same_entries(before, after), script
        assert same_entries(after, after), script
        before = after


def test_a_change_under_a_split_index_is_a_change(index_after):
    before = index_after("git update-index --split-index")
    assert not same_entries(before, index_after("git rm -q --cached z"))


def test_a_skipped_checksum_is_read_and_damage_is_not(index_after, root):
    index = index_after(":")
    size = 32 if "sha256" in (root / ".git/config").read_text() else 20
    assert same_entries(index, index[:-size] + bytes(size))
    for damaged in (
        b"",
        index[:-1],
        index[:100] + bytes(32),
        b"DIRC" + bytes(40),
        index.replace(b"long", b"lung"),
    ):
        assert not same_entries(damaged, damaged)
