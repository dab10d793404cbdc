"""Formats one file's change as a git patch. `git apply` accepts any concatenation of such patches."""

import base64
import hashlib
import stat
import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from cowfs.text.hunks import hunks

MAX_PATCH_FILE_SIZE = 8 << 20
MAX_PATCH_LINES = 500_000
_BINARY_LINE = 52
_LENGTH_LETTERS = (string.ascii_uppercase + string.ascii_lowercase).encode()
_ESCAPES = dict(zip(b'\a\b\t\n\v\f\r"\\', b'abtnvfr"\\', strict=True))


@dataclass
class Side:
    """The old or the new version of a file in a patch."""

    path: bytes
    mode: int  # st_mode
    size: int
    read: Callable[[], bytes]  # a symlink reads as its target


@dataclass
class FilePatch:
    """One file's patch, with its counts of lines. `omitted` is the reason if the contents are not shown."""

    text: bytes
    added: int = 0
    removed: int = 0
    binary: bool = False
    omitted: str | None = None


def file_patch(
    old: Side | None,
    new: Side | None,
    *,
    binary: bool = True,
    max_bytes: int | None = None,
    withhold: str | None = None,
) -> FilePatch:
    """The patch from `old` to `new`, which is empty where git would see no change.

    Sides that share one `read` have the same contents, which are then not read. If `withhold`
    gives a reason, it is shown instead. Directories and special files count as absent, as they do to git.
    """
    special = [side for side in (old, new) if side and not _git_tracks(side) and not stat.S_ISDIR(side.mode)]
    old, new = (side if side and _git_tracks(side) else None for side in (old, new))
    sides = [side for side in (old, new) if side]
    if not sides:
        return _omitted(special[-1].path, "a special file") if special else FilePatch(b"")
    path = sides[-1].path
    if withhold:
        return _omitted(path, withhold)
    too_long = f"its patch is over {max_bytes} bytes"
    if not _share_contents(old, new):
        if max(side.size for side in sides) > MAX_PATCH_FILE_SIZE:
            return _omitted(path, f"larger than {MAX_PATCH_FILE_SIZE >> 20} MiB")
        if max_bytes is not None and abs((new.size if new else 0) - (old.size if old else 0)) > max_bytes:
            return _omitted(path, too_long)
    if old and new and _must_be_remade(old, new):
        gone, made = _same_type(old, None, binary), _same_type(None, new, binary)
        if reason := gone.omitted or made.omitted:
            return _omitted(path, reason)
        patch = FilePatch(gone.text + made.text, made.added, gone.removed, gone.binary or made.binary)
    else:
        patch = _same_type(old, new, binary)
    if max_bytes is not None and len(patch.text) > max_bytes:
        patch.text, patch.omitted = _omitted(path, too_long).text, too_long
    return patch


def _git_tracks(side: Side) -> bool:
    return stat.S_ISREG(side.mode) or stat.S_ISLNK(side.mode)


def _must_be_remade(old: Side, new: Side) -> bool:
    """Whether the change must be written as a deletion and a creation."""
    # A rename carries no mode, so git apply would refuse new files beneath a symlink's old name.
    is_moved_symlink = stat.S_ISLNK(old.mode) and old.path != new.path
    return is_moved_symlink or stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode)


def remark(path: bytes, text: str) -> bytes:
    """A comment line to put between two files' patches. `git apply` ignores it."""
    return b"# %s: %s\n" % (_quoted(path), " ".join(text.split()).encode(errors="replace"))


def _omitted(path: bytes, reason: str) -> FilePatch:
    return FilePatch(remark(path, f"not shown ({reason.strip()})"), omitted=reason)


def _share_contents(old: Side | None, new: Side | None) -> bool:
    return old is not None and new is not None and old.read == new.read


def _same_type(old: Side | None, new: Side | None, binary: bool) -> FilePatch:
    paths = [side.path for side in (old, new) if side]
    old_name, new_name = _quoted(b"a/" + paths[0]), _quoted(b"b/" + paths[-1])
    title = b"diff --git %s %s\n" % (old_name, new_name)
    before = after = b""
    if not _share_contents(old, new):
        before, after = old.read() if old else b"", new.read() if new else b""
    header = _header(old, new, before == after)
    if old and new and before == after:
        return FilePatch(title + header if header else b"")

    is_binary = b"\0" in before or b"\0" in after
    digits = 40 if is_binary and binary else 7
    header += b"index %s..%s" % (_blob_id(old, before)[:digits], _blob_id(new, after)[:digits])
    header += b" %s\n" % _mode(old) if old and new and _mode(old) == _mode(new) else b"\n"
    old_name, new_name = old_name if old else b"/dev/null", new_name if new else b"/dev/null"
    if is_binary and binary:
        body = b"GIT binary patch\n" + _literal(after) + _literal(before)
        return FilePatch(title + header + body, binary=True)
    if is_binary:
        return FilePatch(
            title + header + b"Binary files %s and %s differ\n" % (old_name, new_name), binary=True
        )
    if max(before.count(b"\n"), after.count(b"\n")) > MAX_PATCH_LINES:
        return _omitted(paths[-1], f"more than {MAX_PATCH_LINES:,} lines")
    body, added, removed = hunks(before, after)
    if body:
        # The tab tells `patch` where a name with spaces ends.
        old_name, new_name = (name + b"\t" if b" " in name else name for name in (old_name, new_name))
        header += b"--- %s\n+++ %s\n" % (old_name, new_name)
    return FilePatch(title + header + body, added, removed)


def _header(old: Side | None, new: Side | None, same_contents: bool) -> bytes:
    if old and new:
        header = b""
        if _mode(old) != _mode(new):
            header += b"old mode %s\nnew mode %s\n" % (_mode(old), _mode(new))
        if old.path != new.path:
            header += b"similarity index 100%\n" if same_contents else b""
            header += b"rename from %s\nrename to %s\n" % (_quoted(old.path), _quoted(new.path))
        return header
    if old:
        return b"deleted file mode %s\n" % _mode(old)
    assert new
    return b"new file mode %s\n" % _mode(new)


def _mode(side: Side) -> bytes:
    if stat.S_ISLNK(side.mode):
        return b"120000"
    return b"100755" if side.mode & stat.S_IXUSR else b"100644"


def _blob_id(side: Side | None, contents: bytes) -> bytes:
    if side is None:
        return b"0" * 40
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents, usedforsecurity=False).hexdigest().encode()


def _literal(contents: bytes) -> bytes:
    """The contents in the `literal` form of git's binary patches: deflated, then in base 85."""
    packed = zlib.compress(contents, 1)
    encoded = base64.b85encode(packed, pad=True)
    width = _BINARY_LINE // 4 * 5
    lines = [b"literal %d\n" % len(contents)]
    for number, start in enumerate(range(0, len(packed), _BINARY_LINE)):
        letter = _LENGTH_LETTERS[min(_BINARY_LINE, len(packed) - start) - 1]
        lines.append(b"%c%s\n" % (letter, encoded[number * width : (number + 1) * width]))
    return b"".join(lines) + b"\n"


def _quoted(name: bytes) -> bytes:
    """Git's C-style quoting. Printable UTF-8 stays readable, as with core.quotePath off."""
    text = name.decode(errors="surrogateescape")
    if text.isprintable() and text == text.strip() and '"' not in text and "\\" not in text:
        return name
    return b'"%s"' % b"".join(map(_escaped, name))


def _escaped(byte: int) -> bytes:
    if byte in _ESCAPES:
        return b"\\%c" % _ESCAPES[byte]
    return b"%c" % byte if 0x20 <= byte < 0x7F else b"\\%03o" % byte
