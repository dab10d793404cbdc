import os
import random
import stat
import subprocess

import pytest
from workspaces import manifest

from cowfs.text.patch import MAX_PATCH_FILE_SIZE, MAX_PATCH_LINES, Side, file_patch

FILE, PROGRAM, LINK = stat.S_IFREG | 0o644, stat.S_IFREG | 0o755, stat.S_IFLNK | 0o777
ODD_NAMES = [
    b"a b",
    b" x",
    b"x ",
    b"a\nb",
    b"\xff",
    "报告".encode(),
    b'q"\\',
    b"\t",
    b"-rf",
    b"x b/b c",
    b"\x1b[m",
]


def side(path, contents, mode=FILE):
    return Side(path, mode, len(contents), lambda: contents)


def unreadable():
    raise AssertionError("the contents were read")


def numbered(count):
    return b"".join(b"%d\n" % number for number in range(count))


def build(directory, sides):
    directory.mkdir()
    for each in filter(None, sides):
        path = directory / os.fsdecode(each.path)
        path.parent.mkdir(exist_ok=True)
        if each.mode == LINK:
            os.symlink(each.read(), path)
        else:
            path.write_bytes(each.read())
            path.chmod(stat.S_IMODE(each.mode))
    return manifest(directory)


def assert_git_applies(root, pairs, between=b"", reverse=True):
    before = build(root / "old", [old for old, _ in pairs])
    after = build(root / "new", [new for _, new in pairs])
    patch = between.join(file_patch(old, new).text for old, new in pairs)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=root / "old", check=True)
    assert manifest(root / "old") == after
    if reverse:
        subprocess.run(
            ["git", "apply", "--whitespace=nowarn", "-R"], input=patch, cwd=root / "old", check=True
        )
        assert manifest(root / "old") == before


@pytest.mark.parametrize("between", [b"", file_patch(side(b"a\nb", b""), None, withhold="a\nsecret").text])
def test_git_applies_every_pair_of_contents(root, between):
    contents = [None, b"", b"\n", b"a", b"a\n", b"a\r\nb\r\n", b"a\rb", b"caf\xe9\n", b"\0", b"-- a\n++ b\n"]
    contents += [random.Random(1).randbytes(size) + b"\0" for size in (40, 3000)]
    pairs = [(old, new) for old in contents for new in contents]
    sides = [
        [None if data is None else side(b"%d" % n, data) for data in pair] for n, pair in enumerate(pairs)
    ]
    assert_git_applies(root, sides, between)


def test_git_applies_odd_names_in_every_kind_of_change(root):
    pairs = []
    for name in ODD_NAMES:
        pairs += [
            (side(name, b"a\n"), side(name, b"b\n")),
            (side(b"mode" + name, b"a\n"), side(b"mode" + name, b"a\n", PROGRAM)),
            (None, side(b"empty" + name, b"")),
            (side(b"binary" + name, b"\0"), None),
            (side(b"from" + name, b"a\n"), side(b"to" + name, b"a\n")),
            (side(b"edit" + name, b"a\n"), side(name.hex().encode(), b"b\0", PROGRAM)),
        ]
    assert_git_applies(root, pairs, reverse=False)


def test_git_applies_symlinks_and_changes_of_type(root):
    pairs = [
        (None, side(b"made", b"target", LINK)),
        (side(b"gone", b"target", LINK), None),
        (side(b"retargeted", b"a", LINK), side(b"retargeted", b"b", LINK)),
        (side(b"to-link", b"a\n"), side(b"to-link", b"a", LINK)),
        (side(b"to-file", b"a", LINK), side(b"to-file", b"\0")),
        (side(b"moved", b"a", LINK), side(b"moved/inside", b"a", LINK)),
        (side(b"to-directory", b"a\n"), None),
        (None, side(b"to-directory/f", b"a\n")),
    ]
    assert_git_applies(root, pairs, reverse=False)


def test_git_applies_random_edits(root):
    rng = random.Random(2)
    pairs = []
    for number in range(200):
        old = rng.choices([b"a\n", b"b\n", b"\n", b"c\r\n", b"}\n"], k=rng.randrange(60))
        new = list(old)
        for _ in range(rng.randrange(1, 5)):
            at = rng.randrange(len(new) + 1)
            new[at : at + rng.randrange(3)] = rng.choices([b"a\n", b"new\n", b"end"], k=rng.randrange(3))
        pairs.append((side(b"%d" % number, b"".join(old)), side(b"%d" % number, b"".join(new))))
    assert_git_applies(root, pairs)


def test_the_text_is_gits_own(root):
    old, new = side(b"f", numbered(30)), side(b"f", numbered(30).replace(b"\n5\n", b"\nfive\n") + b"end")
    build(root / "repo", [old])
    subprocess.run("git init -q; git add f", shell=True, cwd=root / "repo", check=True)
    (root / "repo/f").write_bytes(new.read())
    patch = file_patch(old, new)
    assert patch.text == subprocess.check_output(["git", "diff"], cwd=root / "repo")
    assert (patch.added, patch.removed, patch.binary, patch.omitted) == (2, 1, False, None)


def test_large_and_repetitive_files(root):
    rng = random.Random(3)
    noise = [b"".join(rng.choices([b"a\n", b"b\n"], k=150_000)) for _ in range(2)]
    pairs = [
        (side(b"ends", numbered(100_000)), side(b"ends", b"first\n" + numbered(100_000) + b"last\n")),
        (side(b"noise", noise[0]), side(b"noise", noise[1])),
    ]
    assert_git_applies(root, pairs, reverse=False)
    assert (file_patch(*pairs[0]).added, file_patch(*pairs[0]).removed) == (2, 0)


def test_a_pure_rename_or_chmod_reads_nothing_whatever_the_size():
    patch = file_patch(Side(b"a", FILE, 1 << 40, unreadable), Side(b"b", PROGRAM, 1 << 40, unreadable))
    assert patch.omitted is None
    assert patch.text.endswith(b"new mode 100755\nsimilarity index 100%\nrename from a\nrename to b\n")


def test_what_git_cannot_see_is_empty():
    assert file_patch(side(b"f", b"a"), side(b"f", b"a", stat.S_IFREG | 0o600)).text == b""
    assert file_patch(None, Side(b"d", stat.S_IFDIR | 0o755, 0, unreadable)).text == b""


@pytest.mark.parametrize(
    ("mode", "size", "options", "reason"),
    [
        (FILE, 5, {"withhold": "secret"}, "secret"),
        (FILE, MAX_PATCH_FILE_SIZE + 1, {}, "larger than 8 MiB"),
        (FILE, 101, {"max_bytes": 100}, "its patch is over 100 bytes"),
        (stat.S_IFIFO, 0, {}, "a special file"),
    ],
)
def test_omitted_without_being_read(mode, size, options, reason):
    patch = file_patch(None, Side(b"f", mode, size, unreadable), **options)
    assert (patch.text, patch.omitted) == (f"# f: not shown ({reason})\n".encode(), reason)


def test_a_long_patch_is_omitted_but_a_short_one_of_a_long_file_is_not():
    old = side(b"f", numbered(1000))
    assert file_patch(old, side(b"f", numbered(1001)), max_bytes=500).omitted is None
    patch = file_patch(old, side(b"f", numbered(1000).replace(b"1", b"x")), max_bytes=500)
    assert patch.omitted
    assert patch.text.count(b"\n") == 1


def test_binaries_can_be_only_named():
    patch = file_patch(side(b"f", b"\0a"), side(b"f", b"\0b"), binary=False)
    assert patch.binary
    assert patch.text.endswith(b"Binary files a/f and b/f differ\n")


def test_too_many_lines_are_omitted():
    many = side(b"f", b"\n" * (MAX_PATCH_LINES + 1))
    assert file_patch(side(b"f", b"a", LINK), many).text == b"# f: not shown (more than 500,000 lines)\n"


def test_a_file_that_became_special_is_deleted():
    old = side(b"f", b"a\n")
    assert file_patch(old, Side(b"f", stat.S_IFIFO, 0, unreadable)) == file_patch(old, None)
