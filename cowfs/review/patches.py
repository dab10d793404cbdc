"""Renders file pairs as a patch, as hunks or as whole contents, one page at a time."""

import base64
import os
from collections.abc import Sequence
from functools import partial
from stat import S_IFLNK, S_IFREG

from cowfs.history.reader import Reader, is_under
from cowfs.history.secret_files import SecretFiles
from cowfs.history.versions import OTHER_USER
from cowfs.protocol import api, params
from cowfs.review import describe
from cowfs.review.file_pairs import FilePair, FileSide
from cowfs.store.chunks import Unavailable
from cowfs.workspace.workspace import Peer, Workspace

SECRET = "its name looks secret, or once did; --secrets shows it"
_LARGEST_PAGE = 64 << 20


Listing = tuple[list[FilePair], list[api.Folded]]


def listing(pairs: list[FilePair], given: params.Patch, named: Sequence[bytes] = ()) -> Listing:
    """Returns the files to show, and a summary of each collapsed tree.

    `git apply` refuses a patch of `.git`, so a file in there is shown only if it is named.
    """

    def is_git(path: bytes) -> bool:
        return b".git" in path.split(b"/")

    shown, summarised = describe.collapse(
        pairs, lambda pair: (pair.path, pair.kind), lambda root: given.fold or is_git(root), named
    )
    in_git = [path for path in named if is_git(path) and not _wants_contents(given)]
    return [
        pair for pair in shown if not is_git(pair.path) or (in_git and is_under(pair.path, in_git))
    ], summarised


def render(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    pairs: list[FilePair],
    given: params.Patch,
    named: Sequence[bytes] = (),
) -> api.Diff:
    return page(workspace, reader, peer, listing(pairs, given, named), given)


def page(workspace: Workspace, reader: Reader, peer: Peer, listed: Listing, given: params.Patch) -> api.Diff:
    shown, summarised = listed
    budget = min(given.max_bytes or _LARGEST_PAGE, _LARGEST_PAGE)
    texts: list[bytes] = []
    files: list[api.FileDiff] = []
    size = 0
    secrecy = SecretFiles(reader, workspace.policy.is_secret)
    for pair in describe.page(shown, given):
        text, file = _one_file(secrecy, reader, peer, pair, given)
        if not given.stat:
            size += len(text)
            if size > budget and files:
                break
            texts += [] if given.hunks or _wants_contents(given) else [text]
        files.append(file)
    following = given.offset + len(files)
    lacks_some = any("omitted" in file or (file["binary"] and not given.binary) for file in files)
    return {
        "outcome": "partial" if lacks_some and not given.stat else "done",
        "gaps": [],
        "id": 0,
        "patch": os.fsdecode(b"".join(texts)),
        "files": files,
        "folded": summarised,
        "total": len(shown),
        "next": following if following < len(shown) else None,
    }


def _wants_contents(given: params.Patch) -> bool:
    return isinstance(given, params.Diff) and given.contents


def _is_secret(secrecy: SecretFiles, pair: FilePair) -> bool:
    return any(secrecy.covers(*file) for file in (pair.old, pair.new) if file) or any(
        secrecy.covers(name, None) for name in (pair.came_from, pair.went_to) if name
    )


def _one_file(
    secrecy: SecretFiles, reader: Reader, peer: Peer, pair: FilePair, given: params.Patch
) -> tuple[bytes, api.FileDiff]:
    """Returns the bytes that the file adds to the page, which count against its limit, and its entry."""
    entry = _entry(pair)
    if isinstance(given, params.Diff) and given.names:
        return b"", {**entry, "secret": True} if _is_secret(secrecy, pair) else entry
    files = [file for file in (pair.old, pair.new) if file]
    withhold = None
    if not pair.same_contents or _wants_contents(given):
        if peer.is_guest and any(file.version.meta.uid != peer.uid for file in files):
            withhold = OTHER_USER
        elif not given.secrets and _is_secret(secrecy, pair):
            withhold, entry["secret"] = SECRET, True
    if not withhold and not given.stat and (given.hunks or _wants_contents(given)):
        try:
            fill = _fill_contents if _wants_contents(given) else _fill_hunks
            return fill(reader, pair, entry, given.max_bytes), entry
        except Unavailable as reason:
            withhold = str(reason)
    if given.hunks:
        entry["hunks"] = []
    return _fill_patch(reader, pair, entry, given, withhold), entry


def _entry(pair: FilePair) -> api.FileDiff:
    entry: api.FileDiff = {
        "path": os.fsdecode(pair.path),
        "kind": pair.kind,
        "added": 0,
        "removed": 0,
        "binary": False,
    }
    if pair.old:
        entry["old_size"], entry["old_mode"] = (
            pair.old.version.meta.size,
            describe.mode(pair.old.version.meta),
        )
        if pair.kind == "renamed":
            entry["from"] = os.fsdecode(pair.old.path)
    if pair.new:
        entry["new_size"], entry["new_mode"] = (
            pair.new.version.meta.size,
            describe.mode(pair.new.version.meta),
        )
    if pair.old and pair.new and pair.old.version.kind != pair.new.version.kind:
        entry["old_type"] = describe.file_type(pair.old.version.kind)
        entry["new_type"] = describe.file_type(pair.new.version.kind)
    if pair.is_renamed_over:
        entry["kind"], entry["from"], entry["replaced"] = "renamed", os.fsdecode(pair.came_from), True
    elif pair.went_to and not pair.new:
        entry["to"] = os.fsdecode(pair.went_to)
    if pair.shared:
        entry["shared"] = pair.shared
    return entry


def _fill_patch(
    reader: Reader, pair: FilePair, entry: api.FileDiff, given: params.Patch, withhold: str | None
) -> bytes:
    from cowfs.text.patch import Side, file_patch, remark

    shared = partial(reader.versions.read, pair.old.version) if pair.same_contents and pair.old else None
    old, new = (
        file
        and Side(
            file.path,
            file.version.meta.mode,
            file.version.meta.size,
            shared or partial(reader.versions.read, file.version),
        )
        for file in (pair.old, pair.new)
    )
    binary = given.binary and not given.stat
    max_bytes = None if given.stat else given.max_bytes
    try:
        patch = file_patch(old, new, binary=binary, max_bytes=max_bytes, withhold=withhold)
    except Unavailable as reason:
        patch = file_patch(old, new, withhold=str(reason))
    entry["added"], entry["removed"], entry["binary"] = patch.added, patch.removed, patch.binary
    if patch.omitted:
        entry["omitted"] = patch.omitted
    return remark(pair.path, pair.shared) + patch.text if pair.shared else patch.text


def _read(reader: Reader, file: FileSide | None) -> bytes:
    if file and file.version.kind not in (S_IFREG, S_IFLNK):
        raise Unavailable("a special file")
    if file and file.version.meta.size > _LARGEST_PAGE:
        raise Unavailable(f"larger than {_LARGEST_PAGE >> 20} MiB")
    return reader.versions.read(file.version) if file else b""


def _fill_contents(reader: Reader, pair: FilePair, entry: api.FileDiff, max_bytes: int | None) -> bytes:
    old, new = (_read(reader, file) for file in (pair.old, pair.new))
    if pair.old:
        entry["old_data"], entry["old_type"] = (
            base64.b64encode(old).decode(),
            describe.file_type(pair.old.version.kind),
        )
    if pair.new:
        entry["new_data"], entry["new_type"] = (
            base64.b64encode(new).decode(),
            describe.file_type(pair.new.version.kind),
        )
    return old + new


def _fill_hunks(reader: Reader, pair: FilePair, entry: api.FileDiff, max_bytes: int | None) -> bytes:
    """Adds hunks to the entry.

    Only differing lines count against the limits, so a large file can be shown.
    """
    from cowfs.text.hunks import common_ends, each_hunk, first_line
    from cowfs.text.patch import MAX_PATCH_LINES

    entry["hunks"] = []
    old, new = (b"", b"") if pair.same_contents else (_read(reader, pair.old), _read(reader, pair.new))
    if b"\0" in old or b"\0" in new:
        entry["binary"] = True
        return b""
    head, tail = common_ends(old, new)
    if max(text.count(b"\n", head, len(text) - tail) for text in (old, new)) > MAX_PATCH_LINES:
        raise Unavailable(f"more than {MAX_PATCH_LINES:,} lines")
    hunks = list(each_hunk(old, new))
    entry["added"], entry["removed"] = sum(each.added for each in hunks), sum(each.removed for each in hunks)
    text = b"".join(hunk.text for hunk in hunks)
    if max_bytes is not None and len(text) > max_bytes:
        entry["omitted"] = f"its patch is over {max_bytes} bytes"
        return b""
    entry["hunks"] = [
        {
            "old_start": first_line(hunk.old),
            "old_lines": len(hunk.old),
            "new_start": first_line(hunk.new),
            "new_lines": len(hunk.new),
            "lines": os.fsdecode(hunk.text).split("\n")[:-1],
        }
        for hunk in hunks
    ]
    return text
