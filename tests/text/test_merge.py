import pytest

from cowfs.errors import CowfsError
from cowfs.text.merge import MAX_MERGE_SIZE, merge


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "merged"),
    [
        (b"a\nb\nc\n", b"A\nb\nc\n", b"a\nb\nC\n", b"A\nb\nC\n"),
        (b"a\r\nb\r\n\xe9\r\n", b"A\r\nb\r\n\xe9\r\n", b"a\r\nb\r\n", b"A\r\nb\r\n"),
        (b"a\nb\nc", b"A\nb\nc", b"a\nb\nC", b"A\nb\nC"),
        (b"a\nb\nc\n", b"A\nb\nc\n", b"a\nb\nc", b"A\nb\nc"),
        (b"a\nb\nc", b"A\nb\nc", b"a\nb\nc\n.\n", b"A\nb\nc\n.\n"),
        (b"a\nb\nc\n", b"A\nb\nc\n", b"A\nb\nC\n", b"A\nb\nC\n"),
        (b"a\n", b"a\n", b"", b""),
        (b"a\n", b"b\n", b"a\n", b"b\n"),
        (b"a\n", b"b\n", b"c\n", None),
        (b"", b"b\n", b"c\n", None),
        (b"a\n\0\nc\n", b"A\n\0\nc\n", b"a\n\0\nC\n", None),
    ],
)
def test_merge(base, ours, theirs, merged):
    assert merge(base, ours, theirs) == merged
    assert merge(base, theirs, ours) == merged


def test_too_large():
    middle = b"\n" * MAX_MERGE_SIZE
    assert merge(b"a" + middle + b"c", b"A" + middle + b"c", b"a" + middle + b"C") is None


def test_a_missing_program_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(CowfsError, match="diff3") as caught:
        merge(b"a", b"b", b"c")
    assert caught.value.code == "unavailable"
