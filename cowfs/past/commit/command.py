"""Commits only the changes of one turn, step or range on top of HEAD.

This module chooses the files, and `trees` has git build the commit.
"""

import base64
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cowfs.errors import CowfsError
from cowfs.past.commit.changed_programs import CommitPrograms
from cowfs.past.commit.run_git import GitRunner, as_input, failure, records
from cowfs.past.commit.trees import BlobFile, Trees, directories_above
from cowfs.protocol import api, past_results

_UNDER_WAY = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}
_LONGEST_SUBJECT = 72
_SUBMODULE = "160000"
# Fetching this many bytes of unwanted files costs less than another call.
_BYTES_WORTH_A_CALL = 1 << 20
_BYTES_OF_AN_ENTRY = 1 << 10
_NOT_ON_HEAD = "it builds on changes that HEAD lacks, or HEAD has changed the same lines"
_STAGED_OTHERWISE = "another version of it is staged, which would reverse this commit"


class CommitOptions(NamedTuple):
    """The options of `cowfs commit`. `on_output` receives each line that git and its hooks print."""

    message: str | None
    dry_run: bool
    secrets: bool
    trust_hooks: bool
    on_output: Callable[[str], None]


class _Edit(NamedTuple):
    """One entry of the diff, with the repository's path for each side that git is given."""

    number: int
    file: api.FileDiff
    old: str | None
    new: str | None


class _Selection:
    """Sorts the changed files into those to commit and those to leave out."""

    def __init__(self, git: GitRunner, workspace: str, result: past_results.Committed) -> None:
        self._git, self._workspace, self._result = git, workspace, result
        self._is_foreign: dict[str, bool] = {}  # by directory

    def shown(self, path: str) -> str:
        return os.path.relpath(os.path.join(self._git.top, path), self._workspace)

    def in_repository(self, path: str) -> str | None:
        """The path relative to the repository's top, or None if it is not in this repository."""
        inner = os.path.relpath(os.path.join(self._workspace, path), self._git.top)
        for above in directories_above(inner):
            if above not in self._is_foreign:
                self._is_foreign[above] = above == ".." or os.path.lexists(f"{self._git.top}/{above}/.git")
            if self._is_foreign[above]:
                return None
        return inner

    def _tracked(self) -> tuple[set[str], set[str]]:
        """The paths in HEAD or the index, and those of them whose changes git has been told to overlook."""
        tracked = set(records(self._git.attempt("ls-tree", "-rz", "--name-only", "HEAD").stdout))
        overlooked = set()
        for line in records(self._git.run("ls-files", "-svz")):
            facts, _, path = line.partition("\t")
            tag, mode, _, stage = facts.split()
            if stage != "0":
                raise _under_way("merge", self._git)
            tracked.add(path)
            if tag == "S" or tag.islower():  # skip-worktree, or assume-unchanged
                overlooked.add(path)
            if mode == _SUBMODULE:
                self._is_foreign[path] = True
        return tracked, overlooked

    def _ignored(self, paths: set[str]) -> set[str]:
        """The paths that git ignores.

        check-ignore refuses a path below a symlink, so for such a path it is asked about the symlink.
        """
        above = {directory for path in paths for directory in directories_above(path)}
        links = {directory for directory in above if os.path.islink(f"{self._git.top}/{directory}")}
        asked = {
            path: "./" + min(links.intersection(directories_above(path)), key=len, default=path)
            for path in paths
        }
        done = self._git.attempt(
            "check-ignore", "--no-index", "--stdin", "-z", given=as_input(asked.values())
        )
        if done.returncode > 1:
            raise failure("check-ignore", done.stderr)
        ignored = set(records(done.stdout))
        return {path for path in paths if asked[path] in ignored}

    def edits(self, files: Sequence[api.FileDiff], secrets: bool) -> Iterator[_Edit]:
        tracked, overlooked = self._tracked()
        edits = [self._edit(number, file) for number, file in enumerate(files)]
        ignored = self._ignored({path for edit in edits for path in (edit.old, edit.new) if path} - tracked)
        for number, file, old, new in edits:
            if not old and not new:
                self._leave_out(file, "it is not in this repository")
                continue
            new = None if new in ignored else new
            old = old if old in tracked or (new and old not in ignored) else None
            if old in overlooked or new in overlooked:
                reason = "git overlooks it (skip-worktree or assume-unchanged)"
                self._result["passed_over"].append({"path": file["path"], "reason": reason})
            elif new and file.get("secret") and not secrets:
                self._leave_out(file, "it looks secret; --secrets commits it")
            elif old or new:
                yield _Edit(number, file, old, new)

    def _edit(self, number: int, file: api.FileDiff) -> _Edit:
        source = file["path"] if file.get("replaced") else file.get("from", file["path"])
        old = self.in_repository(source) if "old_mode" in file else None
        return _Edit(number, file, old, self.in_repository(file["path"]) if "new_mode" in file else None)

    def _leave_out(self, file: api.FileDiff, reason: str) -> None:
        self._result["left_out"].append({"path": file["path"], "reason": reason})

    def gaps(self, shown: api.Show) -> None:
        """Reports the paths that the work changed without a record as left out, unless git ignores them."""
        for gap in shown["gaps"]:
            inner = {path: self.in_repository(path) for path in gap["paths"]}
            ignored = self._ignored({path for path in inner.values() if path})
            for path in gap["paths"] or [""]:
                if inner.get(path) not in ignored:
                    self._result["left_out"].append({"path": path, "reason": gap["reason"]})


def _under_way(operation: str, git: GitRunner) -> CowfsError:
    message = f"a {operation} is under way in {git.top}; nothing was committed"
    return CowfsError("busy", message, "finish or abort it first; `git status` says how")


def _pages(
    client: past_results.Service, params: dict[str, object], start: int, end: int | None
) -> list[api.FileDiff]:
    files: list[api.FileDiff] = []
    offset: int | None = start
    while offset is not None and (end is None or offset < end):
        page = client.call("diff", {**params, "offset": offset, "limit": end and end - offset})
        files, offset = files + page["files"], page["next"]
    return files


def _with_contents(
    client: past_results.Service,
    params: dict[str, object],
    files: Sequence[api.FileDiff],
    edits: Sequence[_Edit],
) -> Iterator[_Edit]:
    """Adds the contents to each edit.

    Only nearby entries of the diff are fetched together, so that an ignored `node_modules` between two edits
    is never read.
    """
    runs: list[list[_Edit]] = []
    for edit in edits:
        between = files[runs[-1][-1].number + 1 : edit.number] if runs else []
        cost = sum(_BYTES_OF_AN_ENTRY + each.get("old_size", 0) + each.get("new_size", 0) for each in between)
        if not runs or cost > _BYTES_WORTH_A_CALL:
            runs.append([])
        runs[-1].append(edit)
    for run in runs:
        fetched = _pages(
            client, params | {"contents": True, "secrets": True}, run[0].number, run[-1].number + 1
        )
        by_path = {file["path"]: file for file in fetched}
        for edit in run:
            if edit.file["path"] not in by_path:
                raise CowfsError("busy", "that turn is still changing files", "commit it once it has ended")
            yield edit._replace(file=by_path[edit.file["path"]])


def _file(data: str, mode: str, kind: api.FileType) -> BlobFile:
    return BlobFile(base64.b64decode(data), int(mode, 8), kind == "symlink")


def _sides(
    edits: Iterator[_Edit], result: past_results.Committed
) -> tuple[dict[str, BlobFile | None], dict[str, BlobFile | None]]:
    """The contents of every path that the work changed, before the work and after it."""
    before: dict[str, BlobFile | None] = {}
    after: dict[str, BlobFile | None] = {}
    for _, file, old, new in edits:
        if file.get("omitted") == "a special file":
            result["left_out"].append({"path": file["path"], "reason": "git keeps no special files"})
        elif reason := file.get("omitted") or file.get("shared"):
            result["conflicts"].append({"path": file["path"], "reason": reason})
        else:
            if old:
                before[old] = _file(file["old_data"], file["old_mode"], file["old_type"])
            if new:
                after[new] = _file(file["new_data"], file["new_mode"], file["new_type"])
    absent: dict[str, BlobFile | None] = dict.fromkeys([*before, *after])
    return absent | before, absent | after


def _default_message(client: past_results.Service, shown: api.Show) -> str:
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
    client: past_results.Service, ref: int | str, paths: Sequence[str], options: CommitOptions
) -> past_results.Committed:
    message = options.message
    if message is not None and (not message.strip() or "\0" in message):
        raise CowfsError("usage", "the message is empty, or holds a NUL", "leave it out to use the label")
    shown: api.Show = client.call("show", {"ref": ref, "paths": list(paths), "limit": 0})
    if paths and not shown["total"]:
        raise CowfsError(
            "no_such_path", f"{ref} changed none of those paths", f"`cowfs show {ref}` lists them"
        )
    git = GitRunner(client.directory)
    for name, operation in _UNDER_WAY.items():
        if git.value("rev-parse", "-q", "--verify", name):
            raise _under_way(operation, git)
    result: past_results.Committed = {
        "outcome": "nothing",
        "ref": shown["id"],
        "commit": None,
        "branch": git.value("symbolic-ref", "-q", "--short", "HEAD"),
        "message": message.strip() if message else _default_message(client, shown),
        "paths": [],
        "conflicts": [],
        "left_out": [],
        "passed_over": [],
    }
    _commit(client, git, shown, paths, options, result)
    if result["conflicts"]:
        result["outcome"] = "conflict"
    elif result["left_out"] and not options.dry_run:
        result["outcome"] = "partial"
    elif result["paths"]:
        result["outcome"] = "planned" if options.dry_run else "done"
    return result


def _commit(
    client: past_results.Service,
    git: GitRunner,
    shown: api.Show,
    paths: Sequence[str],
    options: CommitOptions,
    result: past_results.Committed,
) -> None:
    """Fills in `result`, and stops at the first kind of conflict."""
    status: api.Status = client.call("status")
    selection = _Selection(git, status["workspace"], result)
    params: dict[str, object] = {"ref": shown["id"], "paths": list(paths), "no_undone": True}
    files = _pages(client, params | {"names": True}, 0, None)
    edits = list(selection.edits(files, options.secrets))
    selection.gaps(shown)
    if not edits:
        return
    if not options.trust_hooks:
        directories = {above for edit in edits for above in directories_above(edit.new or edit.old or "")}
        if untrusted := CommitPrograms(git, directories).changed_by_agents(client, status):
            result["conflicts"], result["cause"] = untrusted, "programs"
            return
    before, after = _sides(_with_contents(client, params, files, edits), result)
    with tempfile.TemporaryDirectory(prefix="cowfs-") as scratch:
        trees = Trees(git, scratch)
        new = trees.merge(trees.head_with(before), trees.head, trees.head_with(after))
        result["conflicts"] += [
            {"path": selection.shown(path), "reason": _NOT_ON_HEAD} for path in new.conflicts
        ]
        if result["conflicts"]:
            result["cause"] = "head"
            return
        staged = trees.merge(trees.head, trees.staged, new.tree)
        if staged.conflicts:
            result["cause"] = "index"
            result["conflicts"] = [
                {"path": selection.shown(path), "reason": _STAGED_OTHERWISE} for path in staged.conflicts
            ]
            return
        tree = new.tree
        if tree != trees.head and not options.dry_run:
            result["commit"], tree = trees.commit(tree, staged.tree, result["message"], options.on_output)
        result["paths"] = sorted(map(selection.shown, trees.differences(trees.head, tree)))
