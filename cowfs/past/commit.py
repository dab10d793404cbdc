"""A git commit of just some work's changes, on top of HEAD. The work tree is not touched."""

import base64
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from cowfs import api
from cowfs.errors import CowfsError
from cowfs.past import results
from cowfs.past.plumbing import Blob, Git
from cowfs.text.merge import merge

_SYMLINK, _SUBMODULE, _PLAIN, _EXECUTABLE = b"120000", b"160000", b"100644", b"100755"
_UNDER_WAY = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}
_WHOLE_FILES = {"contents": True, "no_ignored": True, "secrets": True}
_LONGEST_SUBJECT = 72


class File(NamedTuple):
    mode: bytes
    text: bytes


class Edit(NamedTuple):
    """Paths are the repository's. `source` differs from `path` in a rename."""

    path: bytes
    source: bytes
    old: File | None
    new: File | None


class _Clash(Exception):
    pass


def _merged(base: File | None, ours: File | None, theirs: File | None) -> File | None:
    if ours in (base, theirs):
        return theirs
    if base == theirs:
        return ours
    if base is None:
        raise _Clash("HEAD has another file there")
    if ours is None:
        raise _Clash("it is not in HEAD")
    has_link = _SYMLINK in (base.mode, ours.mode, theirs and theirs.mode)
    text = None if theirs is None or has_link else merge(base.text, ours.text, theirs.text)
    if theirs is None or text is None:
        raise _Clash("it builds on changes that HEAD lacks, or HEAD has changed the same lines")
    return File(ours.mode if theirs.mode == base.mode else theirs.mode, text)


class _Committer:
    def __init__(self, git: Git, workspace: str, scratch: str) -> None:
        self._git, self._workspace, self._scratch = git, workspace, scratch
        self.head = git.value("rev-parse", "-q", "--verify", "HEAD^{commit}")
        self._tree = git.tree_of(self.head)
        self._index, is_unmerged = git.index()
        doing = [name for ref, name in _UNDER_WAY.items() if git.value("rev-parse", "-q", "--verify", ref)]
        if doing or is_unmerged:
            message = f"a {(*doing, 'merge')[0]} is under way in {git.top}; nothing was committed"
            raise CowfsError("busy", message, "finish or abort it first; `git status` says how")
        self._has_modes = git.value("config", "--type=bool", "core.fileMode") != b"false"
        self._texts: dict[bytes, bytes] = {}
        self.conflicts: list[api.Problem] = []
        self.left_out: list[api.Problem] = []
        self.changes: dict[bytes, File | None] = {}

    def shown(self, path: bytes) -> str:
        return os.path.relpath(os.path.join(self._git.top, os.fsdecode(path)), self._workspace)

    def _ours(self, path: str) -> bytes | None:
        """None for a path of another repository, or of none."""
        inner = os.path.relpath(os.path.join(self._workspace, path), self._git.top)
        if inner.split("/")[0] == "..":
            return None
        for above in _directories(os.fsencode(inner)):
            is_submodule = above in self._tree and self._tree[above].mode == _SUBMODULE
            if is_submodule or os.path.lexists(os.path.join(self._git.top, os.fsdecode(above), ".git")):
                return None
        return os.fsencode(inner)

    def edits(self, files: Sequence[api.FileDiff]) -> list[Edit]:
        found = []
        for file in files:
            is_moved = "from" in file and not file.get("replaced")
            path, source = self._ours(file["path"]), self._ours(file["from" if is_moved else "path"])
            if path is None and source is None:
                self.left_out.append({"path": file["path"], "reason": "it is not in this repository"})
            elif file.get("omitted") == "a special file":
                self.left_out.append({"path": file["path"], "reason": "git keeps no special files"})
            elif reason := file.get("omitted") or file.get("shared"):
                self.conflicts.append({"path": file["path"], "reason": reason})
            else:
                old = (
                    _file(file.get("old_data"), file.get("old_type"), file.get("old_mode"))
                    if source
                    else None
                )
                new = (
                    _file(file.get("new_data"), file.get("new_type"), file.get("new_mode")) if path else None
                )
                found.append(Edit(path or source or b"", source or path or b"", old, new))
        return self._as_stored(found)

    def _as_stored(self, edits: list[Edit]) -> list[Edit]:
        attributes = self._git.attributes({path for edit in edits for path in (edit.path, edit.source)})

        def stored(path: bytes, file: File | None) -> File | None:
            if file is None or file.mode == _SYMLINK:
                return file
            mode = file.mode if self._has_modes else self._tree.get(path, Blob(_PLAIN, b"")).mode
            is_converted = b"\r\n" in file.text or path in attributes
            return File(
                mode, self._git.as_stored(path, file.text, self._scratch) if is_converted else file.text
            )

        found = []
        for edit in edits:
            if any(b"filter" in attributes.get(path, ()) for path in (edit.path, edit.source)):
                reason = "it goes through a git filter, which cowfs never runs: commit it with git"
                self.conflicts.append({"path": self.shown(edit.path), "reason": reason})
            else:
                found.append(
                    edit._replace(old=stored(edit.source, edit.old), new=stored(edit.path, edit.new))
                )
        return found

    def _file_in(self, tree: dict[bytes, Blob], path: bytes) -> File | None:
        blob = tree.get(path)
        return File(blob.mode, self._texts.get(blob.id, blob.id)) if blob else None

    def plan(self, edits: Sequence[Edit]) -> None:
        paths = {path for edit in edits for path in (edit.path, edit.source)}
        blobs = (tree.get(path) for tree in (self._tree, self._index) for path in paths)
        self._texts = self._git.read(blob.id for blob in blobs if blob and blob.mode != _SUBMODULE)
        for edit in edits:
            try:
                self._plan_one(edit)
            except _Clash as clash:
                self.conflicts.append({"path": self.shown(edit.path), "reason": str(clash)})
        self.changes = {p: file for p, file in self.changes.items() if file != self._file_in(self._tree, p)}
        after = {*self._tree, *self.changes} - {path for path, file in self.changes.items() if file is None}
        for path in _tangled(after):
            reason = "HEAD has a file where it needs a directory, or the other way round"
            self.conflicts.append({"path": self.shown(path), "reason": reason})

    def _plan_one(self, edit: Edit) -> None:
        at_source, at_path = (self._file_in(self._tree, path) for path in (edit.source, edit.path))
        if edit.source == edit.path or (at_source is None and at_path):
            self.changes[edit.path] = _merged(edit.old, at_path, edit.new)
        elif at_source is None:
            raise _Clash(f"{self.shown(edit.source)}, which it was renamed from, is not in HEAD")
        elif at_path:
            raise _Clash("HEAD has another file there")
        else:
            self.changes |= {edit.source: None, edit.path: _merged(edit.old, at_source, edit.new)}

    def _staged(self) -> dict[bytes, File | None]:
        """The index moves along with HEAD, so that what was staged is what is staged."""
        found = {}
        for path, file in self.changes.items():
            with suppress(_Clash):
                found[path] = _merged(self._file_in(self._tree, path), self._file_in(self._index, path), file)
        after = {*self._index, *found} - {path for path, file in found.items() if file is None}
        for top in _tangled(after):
            found = {path: file for path, file in found.items() if not (path + b"/").startswith(top + b"/")}
        return found

    def commit(self, message: str) -> bytes:
        git, staged = self._git, self._staged()
        git.run("var", "GIT_AUTHOR_IDENT")
        texts = list({file.text for each in (self.changes, staged) for file in each.values() if file})
        ids = dict(zip(texts, git.write(texts, self._scratch), strict=True))

        def blobs(files: dict[bytes, File | None]) -> dict[bytes, Blob | None]:
            return {path: Blob(file.mode, ids[file.text]) if file else None for path, file in files.items()}

        index = f"{self._scratch}/index"
        apart = {b"GIT_INDEX_FILE": os.fsencode(index)}
        git.run("read-tree", self.head or b"--empty", variables=apart)
        git.stage(blobs(self.changes), index)
        tree = git.run("write-tree", variables=apart).strip()
        parents = [b"-p", self.head] if self.head else []
        text = message.encode(errors="surrogateescape")
        made = git.run("commit-tree", "--no-gpg-sign", *parents, tree, given=text + b"\n").strip()
        git.stage(blobs(staged))
        try:
            git.run(
                "update-ref", "-m", b"commit: " + text.partition(b"\n")[0], "HEAD", made, self.head or b""
            )
        except BaseException:
            git.stage({path: self._index.get(path) for path in staged})
            raise
        return made


def _directories(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _tangled(paths: set[bytes]) -> list[bytes]:
    """Those that are files, and that others need as directories."""
    directories = {path.rpartition(b"/")[0] for path in paths}
    return sorted(paths & {*directories, *(above for path in directories for above in _directories(path))})


def _file(data: str | None, kind: str | None, mode: str | None) -> File | None:
    if data is None:
        return None
    git_mode = _SYMLINK if kind == "symlink" else _EXECUTABLE if int(mode or "0", 8) & 0o100 else _PLAIN
    return File(git_mode, base64.b64decode(data))


def _files(client: results.Service, ref: int | str, paths: Sequence[str]) -> list[api.FileDiff]:
    files: list[api.FileDiff] = []
    offset: int | None = 0
    while offset is not None:
        page = client.call("diff", {"ref": ref, "paths": list(paths), "offset": offset, **_WHOLE_FILES})
        files, offset = files + page["files"], page["next"]
    return files


def _default_message(client: results.Service, shown: api.Show) -> str:
    """The label, with its credentials masked. One too long for a subject is given whole below it."""
    label = shown["label"]
    if not label and "turns" not in shown and "." in str(shown["id"]):
        label = client.call("show", {"ref": str(shown["id"]).partition(".")[0], "limit": 0})["label"]
    elif not label and (turns := shown.get("turns")):
        listed = client.call("log", {"n": turns[-1] - turns[0] + 1, "before": turns[-1] + 1})["turns"]
        labels = [turn["label"].strip() for turn in reversed(listed) if turn["id"] in turns and turn["label"]]
        label = "\n\n".join(dict.fromkeys(labels))
    label = label.replace("\0", "").strip() or f"Changes of {shown['id']}"
    subject, _, body = label.partition("\n")
    if len(subject) > _LONGEST_SUBJECT:
        subject, body = subject[: _LONGEST_SUBJECT - 3] + "...", label
    return f"{subject}\n\n{body.strip()}".strip()


def commit(
    client: results.Service, ref: int | str, paths: Sequence[str], message: str | None, dry_run: bool
) -> results.Committed:
    if message is not None and (not message.strip() or "\0" in message):
        raise CowfsError("usage", "the message is empty, or holds a NUL", "leave it out to use the label")
    shown: api.Show = client.call("show", {"ref": ref, "paths": list(paths), "limit": 0})
    if paths and not shown["total"]:
        raise CowfsError(
            "no_such_path", f"{ref} changed none of those paths", f"`cowfs show {ref}` lists them"
        )
    git = Git(client.directory)
    message = message.strip() if message else _default_message(client, shown)
    with tempfile.TemporaryDirectory(prefix="cowfs-") as scratch:
        workspace = client.call("status")["workspace"]
        committer = _Committer(git, workspace, scratch)
        committer.plan(committer.edits(_files(client, shown["id"], paths)))
        left_out = committer.left_out + list(_gaps(git, workspace, shown))
        branch = git.value("symbolic-ref", "-q", "--short", "HEAD")
        result: results.Committed = {
            "outcome": "conflict" if committer.conflicts else "planned" if committer.changes else "nothing",
            "ref": shown["id"],
            "commit": None,
            "branch": os.fsdecode(branch) if branch else None,
            "message": message,
            "paths": sorted(map(committer.shown, committer.changes)),
            "conflicts": committer.conflicts,
            "left_out": left_out,
        }
        if result["outcome"] == "planned" and not dry_run:
            result["commit"], result["outcome"] = committer.commit(message).decode(), "done"
    if left_out and not dry_run and result["outcome"] != "conflict":
        result["outcome"] = "partial"
    return result


def _gaps(git: Git, workspace: str, shown: api.Show) -> Iterator[api.Problem]:
    """What the work changed with no record, unless git ignores it anyway."""
    for gap in shown["gaps"]:
        for path in gap["paths"] or [""]:
            if not path or git.attempt("check-ignore", "-q", "--", os.path.join(workspace, path)).returncode:
                yield {"path": path, "reason": gap["reason"]}
