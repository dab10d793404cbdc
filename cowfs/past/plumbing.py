"""Git's plumbing, with every way off by which a repository could have it run a program.

An agent may have written the hooks and the configuration. Git itself is used, rather than a library,
because only it writes every kind of index and ref store, and knows who the author is.
"""

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cowfs.errors import CowfsError

_SWITCHED_OFF = {
    b"core.hooksPath": os.fsencode(os.devnull),
    b"core.fsmonitor": b"",  # To an older git, `false` is the name of a program.
    b"core.safecrlf": b"false",
}
_OLDEST = (2, 31)  # the first to take settings from GIT_CONFIG_COUNT
_DROPPED = (b"GIT_INDEX_FILE", b"GIT_DIR", b"GIT_WORK_TREE", b"GIT_CONFIG_PARAMETERS")


class Blob(NamedTuple):
    mode: bytes  # b"100644"
    id: bytes


class Git:
    def __init__(self, directory: str) -> None:
        self.top = directory
        self._settings = dict(_SWITCHED_OFF)
        version = tuple(int(part) for part in self.run("version").split()[2].split(b".")[:2])
        if version < _OLDEST:
            raise CowfsError(
                "unavailable", "committing needs git 2.31 or newer", "`cowfs diff REF` gives the patch"
            )
        top = self.attempt("rev-parse", "--show-toplevel")
        if top.returncode:
            cause = top.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
            raise CowfsError(
                "no_repository", f"cannot commit from {directory}: {cause}", "`git init` makes one"
            )
        self.top = os.fsdecode(top.stdout.removesuffix(b"\n"))
        for key in self.run("config", "--list", "--name-only", "-z").split(b"\0"):
            section, name = key.partition(b".")[0], key.rpartition(b".")[0]
            # Even writing the index runs a file's filter, if the file is as new as the index.
            if section == b"filter":
                self._settings |= {name + part: b"" for part in (b".clean", b".smudge", b".process")}
                self._settings[name + b".required"] = b"false"
            elif section == b"hook" and name != section:
                self._settings |= {name + b".event": b"", name + b".enabled": b"false"}

    def attempt(
        self, *words: str | bytes, given: bytes = b"", variables: Mapping[bytes, bytes] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        environment = {name: value for name, value in os.environb.items() if name not in _DROPPED}
        first = int(environment.get(b"GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(self._settings.items(), first):
            environment |= {b"GIT_CONFIG_KEY_%d" % number: key, b"GIT_CONFIG_VALUE_%d" % number: value}
        environment[b"GIT_CONFIG_COUNT"] = b"%d" % (first + len(self._settings))
        environment[b"GIT_DISCOVERY_ACROSS_FILESYSTEM"] = b"1"  # The workspace may be a part of a repository.
        # A partial clone would fetch a missing object, through whatever its remote names.
        environment |= {b"GIT_NO_LAZY_FETCH": b"1", b"GIT_ALLOW_PROTOCOL": b"", **(variables or {})}
        try:
            return subprocess.run(
                ["git", *words],
                cwd=self.top,
                env=environment,
                input=given,
                capture_output=True,
            )
        except OSError as error:
            raise CowfsError("unavailable", f"cannot run git: {error.strerror}", "install git") from None

    def run(
        self, *words: str | bytes, given: bytes = b"", variables: Mapping[bytes, bytes] | None = None
    ) -> bytes:
        done = self.attempt(*words, given=given, variables=variables)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
            cause = next((line for line in lines if line.startswith(("fatal: ", "error: "))), lines[-1])
            hint = "`git status` shows the state of the repository; no commit was made"
            if "user.email" in "".join(lines):
                hint = "`git config user.name NAME` and `git config user.email ADDRESS` say who you are"
            code = "busy" if ".lock'" in cause else "git_failed"
            raise CowfsError(
                code, f"git {os.fsdecode(words[0])} failed: {cause.partition(': ')[2] or cause}", hint
            )
        return done.stdout

    def value(self, *words: str) -> bytes | None:
        done = self.attempt(*words)
        return None if done.returncode else done.stdout.strip()

    def tree_of(self, commit: bytes | None) -> dict[bytes, Blob]:
        found = {}
        for line in self.run("ls-tree", "-rz", commit).split(b"\0")[:-1] if commit else ():
            facts, _, path = line.partition(b"\t")
            found[path] = Blob(*facts.split()[::2])
        return found

    def index(self) -> tuple[dict[bytes, Blob], bool]:
        """What is staged, and whether any of it is unmerged."""
        found, is_unmerged = {}, False
        for line in self.run("ls-files", "-sz").split(b"\0")[:-1]:
            facts, _, path = line.partition(b"\t")
            mode, blob, stage = facts.split()
            found[path], is_unmerged = Blob(mode, blob), is_unmerged or stage != b"0"
        return found, is_unmerged

    def read(
        self, ids: Iterable[bytes], variables: Mapping[bytes, bytes] | None = None
    ) -> dict[bytes, bytes]:
        wanted, found, at = set(ids), {}, 0
        text = self.run(
            "cat-file", "--batch", given=b"".join(each + b"\n" for each in wanted), variables=variables
        )
        for _ in wanted:
            start = text.index(b"\n", at) + 1
            name, kind, *size = text[at:start].split()
            if kind != b"blob":
                message = f"the repository lacks the object {name.decode()}"
                raise CowfsError("git_failed", message, "`git fsck` checks it; in a partial clone, fetch it")
            found[name], at = text[start : start + int(size[0])], start + int(size[0]) + 1
        return found

    def write(self, texts: Sequence[bytes], scratch: str) -> list[bytes]:
        for number, text in enumerate(texts):
            with open(f"{scratch}/{number}", "wb") as file:
                file.write(text)
        paths = "".join(f"{scratch}/{number}\n" for number in range(len(texts)))
        return self.run(
            "hash-object", "-w", "--no-filters", "--stdin-paths", given=os.fsencode(paths)
        ).split()

    def attributes(self, paths: Iterable[bytes]) -> dict[bytes, set[bytes]]:
        """Of those that make a file differ from its blob, the ones that each path has."""
        names = ("filter", "ident", "working-tree-encoding")
        fields = self.run("check-attr", "--stdin", "-z", *names, given=b"\0".join(paths)).split(b"\0")
        found: dict[bytes, set[bytes]] = {}
        for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
            if value not in (b"unspecified", b"unset"):
                found.setdefault(path, set()).add(name)
        return found

    def as_stored(self, path: bytes, text: bytes, scratch: str) -> bytes:
        """After git's own conversions of line endings and encodings. It writes only to `scratch`."""
        elsewhere = {b"GIT_OBJECT_DIRECTORY": os.fsencode(scratch)}
        name = self.run(
            "hash-object", "-w", "--stdin", b"--path=" + path, given=text, variables=elsewhere
        ).strip()
        return self.read([name], elsewhere)[name]

    def stage(self, changes: Mapping[bytes, Blob | None], index: str | None = None) -> None:
        """Removals go first, so that a file may take a directory's place."""
        zeros = b"0" * len(self.run("hash-object", "--stdin").strip())
        ordered = sorted(changes.items(), key=lambda change: change[1] is not None)
        lines = b"".join(b"%s %s\t%s\0" % (*(blob or (b"0", zeros)), path) for path, blob in ordered)
        variables = {b"GIT_INDEX_FILE": os.fsencode(index)} if index else None
        self.run("update-index", "-z", "--index-info", given=lines, variables=variables)
