"""Has git build and merge the trees of a commit in a temporary index, and then commit one of them."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from cowfs.errors import CowfsError
from cowfs.past.commit.run_git import GitRunner, as_input, failure, records

_USAGE_ERROR = 129
_ANYBODY = {f"GIT_{role}_{field}": "cowfs" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}


class BlobFile(NamedTuple):
    """The contents and mode of a file to add to a tree."""

    data: bytes
    mode: int
    is_symlink: bool


class Merged(NamedTuple):
    """The result of merging two trees."""

    tree: str
    conflicts: list[str]  # paths


def directories_above(path: str) -> Iterator[str]:
    while path := os.path.dirname(path):
        yield path


class Trees:
    """Builds trees for one commit.

    Until `commit` is called, new objects go to `scratch`, so that a refusal leaves the repository as it was.
    """

    def __init__(self, git: GitRunner, scratch: str) -> None:
        self._repository, self._scratch = git, scratch
        os.makedirs(f"{scratch}/objects/info")
        with open(f"{scratch}/objects/info/alternates", "wb") as alternates:
            alternates.write(os.fsencode(git.path_of("objects")) + b"\n")
        self._index = f"{scratch}/index"
        self._git = git.using(GIT_INDEX_FILE=self._index, GIT_OBJECT_DIRECTORY=f"{scratch}/objects")
        # A copy keeps the skip-worktree bits of a sparse checkout, and spares git from hashing every file.
        with suppress(FileNotFoundError):
            shutil.copy2(git.path_of("index"), self._index)
        self._head_commit = git.value("rev-parse", "-q", "--verify", "HEAD")
        self.head = self._tree_of(self._head_commit) if self._head_commit else self._git.line("mktree")
        self.staged = self._git.line("write-tree", "--missing-ok")

    def _tree_of(self, commit: str) -> str:
        return self._repository.line("rev-parse", commit + "^{tree}")

    def head_with(self, files: Mapping[str, BlobFile | None]) -> str:
        """HEAD's tree after `git add` of these files, with git's filters applied. None removes a file."""
        work_tree = tempfile.mkdtemp(dir=self._scratch)
        present = {path: file for path, file in files.items() if file}
        _write_work_tree(work_tree, present, self._repository.top)
        self._git.run("read-tree", "--reset", "-i", self.head)
        self._git.run(
            "update-index", "--force-remove", "-z", "--stdin", given=as_input(files.keys() - present)
        )
        elsewhere = self._git.using(
            GIT_DIR=self._git.line("rev-parse", "--absolute-git-dir"), GIT_WORK_TREE=work_tree
        )
        elsewhere.top = work_tree
        elsewhere.run("update-index", "--add", "--replace", "-z", "--stdin", given=as_input(present))
        return self._git.line("write-tree", "--missing-ok")

    def merge(self, base: str, ours: str, theirs: str) -> Merged:
        if ours in (base, theirs) or base == theirs:
            return Merged(ours if base == theirs else theirs, [])
        # Before git 2.45, merge-tree takes only commits.
        git, making = self._git.using(**_ANYBODY), ("commit-tree", "--no-gpg-sign", "-m", "merge")
        parent = git.line(*making, base)
        sides = [git.line(*making, "-p", parent, tree) for tree in (ours, theirs)]
        options = ("--write-tree", "--name-only", "--no-messages", "-z")
        done = git.attempt("-c", "merge.directoryRenames=false", "merge-tree", *options, *sides)
        if done.returncode == _USAGE_ERROR:
            message = "setting these changes apart from the others needs git 2.38 or newer"
            raise CowfsError("unavailable", message, "`cowfs diff REF` gives the patch")
        if done.returncode > 1 or not done.stdout:
            raise failure("merge-tree", done.stderr)
        tree, *paths = records(done.stdout)
        return Merged(tree, (paths or ["."]) if done.returncode else [])

    def differences(self, old: str, new: str) -> dict[str, str]:
        """Each path that differs, with its mode and object in `new`. The mode is 0 where it is gone."""
        fields = records(self._git.run("diff-tree", "-r", "-z", "--no-renames", old, new))
        return {
            path: " ".join(facts.split()[1:4:2])
            for facts, path in zip(fields[::2], fields[1::2], strict=True)
        }

    def _stage(self, entries: Mapping[str, str]) -> None:
        """Changes the real index. Removals go first, so that a file may take a directory's place."""
        lines = sorted(f"{entry}\t{path}" for path, entry in entries.items())
        self._repository.run("update-index", "-z", "--index-info", given=as_input(lines))

    def _keep_objects(self, *trees: str) -> None:
        """Copies the new objects of these trees from the scratch directory into the repository."""
        wanted = "".join(f"{tree}\n" for tree in (*trees, f"^{self.head}", f"^{self.staged}")).encode()
        packing = ("pack-objects", "--revs", "--local", "--missing=allow-any", "--stdout", "-q")
        self._repository.run("unpack-objects", "-q", given=self._git.run(*packing, given=wanted))

    def commit(
        self, tree: str, staged: str, message: str, on_output: Callable[[str], None]
    ) -> tuple[str, str]:
        """Commits `tree`, and leaves `staged` in the real index. Returns the commit and the tree that it got.

        The index moves first. If this process is killed in between, the work is then staged. In the other
        order its reversal would be, and the user's next commit would delete it.
        """
        git, forward = self._repository, self.differences(self.staged, staged)
        git.run("var", "GIT_AUTHOR_IDENT")
        self._keep_objects(tree, staged)
        apart = git.using(GIT_INDEX_FILE=self._index)
        apart.run("read-tree", "--reset", "-i", tree)
        with open(f"{self._scratch}/message", "wb") as file:
            file.write(os.fsencode(message) + b"\n")
        in_index = set(records(git.run("ls-files", "-z")))
        if git.value("rev-parse", "-q", "--verify", "HEAD") != self._head_commit:
            raise CowfsError("busy", "HEAD moved meanwhile; nothing was committed", "run the command again")
        self._stage(forward)
        try:
            apart.commit(file.name, on_output)
        finally:
            made = git.value("rev-parse", "-q", "--verify", "HEAD")
            if made == self._head_commit:
                self._unstage(staged, in_index)
            elif made:
                self._follow_hooks(tree, staged, self._tree_of(made))
        assert made is not None
        return made, self._tree_of(made)

    def _unstage(self, staged: str, in_index: set[str]) -> None:
        """Restores the real index after a commit that failed."""
        back = self.differences(staged, self.staged)
        self._stage(back)
        # A tree cannot hold the entries of `git add -N`.
        if intended := [path for path, entry in back.items() if entry.startswith("0") and path in in_index]:
            adding = ("add", "-N", "-f", "--pathspec-from-file=-", "--pathspec-file-nul")
            self._repository.attempt("--literal-pathspecs", *adding, given=as_input(intended))

    def _follow_hooks(self, planned: str, staged: str, committed: str) -> None:
        """Stages whatever a hook, such as a formatter, added to the commit.

        Otherwise the index would reverse it in the next commit.
        """
        if committed != planned:
            merged = self.merge(planned, staged, committed)
            self._keep_objects(merged.tree)
            as_committed = self.differences(staged, committed)
            entries = self.differences(staged, merged.tree)
            self._stage(
                {path: entry for path, entry in entries.items() if path not in merged.conflicts}
                | {path: as_committed[path] for path in merged.conflicts if path in as_committed}
            )


def _write_work_tree(top: str, files: Mapping[str, BlobFile], real_top: str) -> None:
    directories = {"", *(above for path in files for above in directories_above(path))}
    for directory in sorted(directories):
        os.makedirs(os.path.join(top, directory), exist_ok=True)
    for path, file in files.items():
        target = os.path.join(top, path)
        if file.is_symlink:
            os.symlink(os.fsdecode(file.data), target)
        else:
            with open(target, "xb") as written:
                written.write(file.data)
            os.chmod(target, 0o755 if file.mode & 0o100 else 0o644)
    _link_the_rest(top, directories, real_top)


def _link_the_rest(top: str, directories: Iterable[str], real_top: str) -> None:
    """Links the other files of the real work tree into the temporary one.

    A filter may be a script there, or read its settings from there, by a relative path.
    """
    for directory in directories:
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(os.path.join(real_top, directory)):
                real, link = (os.path.join(each, directory, name) for each in (real_top, top))
                if not os.path.lexists(link):
                    # Git does not follow a symlink to read attributes.
                    (shutil.copyfile if name == ".gitattributes" else os.symlink)(real, link)
