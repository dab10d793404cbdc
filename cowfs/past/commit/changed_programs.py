"""Finds the changes that agents made to the programs which `git commit` runs, and to the settings for them.

An agent may be confined while the user is not. A hook that it wrote would run with the user's rights.
"""

import base64
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator

from cowfs.errors import CowfsError
from cowfs.locate import is_within
from cowfs.past.commit.run_git import GitRunner, records
from cowfs.protocol import api, past_results

_NAMES_A_PROGRAM = (
    r"core\.(fsmonitor|sshcommand|askpass)|filter\..+\.(clean|smudge|process)|merge\..+\.driver"
    r"|gpg\.(.+\.)?(program|defaultkeycommand)|hook\..+\.command|credential\.(.+\.)?helper"
    r"|remote\..+\.uploadpack|gc\.recentobjectshook"
)
_NAMES_A_FILE = r"include\.path|includeif\..+\.path"
_DECIDES_WHAT_RUNS = (
    rf"{_NAMES_A_PROGRAM}|{_NAMES_A_FILE}|core\.(hookspath|attributesfile|worktree)|(filter|gpg|hook|protocol)\..+"
    r"|commit\.gpgsign|user\.signingkey|extensions\.worktreeconfig"
)
_NOT_RUN_BY_COMMIT = (
    r".*\.sample|\.gitignore"
    r"|(pre|post)-(push|rebase|checkout|merge|merge-commit|rewrite|applypatch|receive|update)"
)
# pre-commit and lefthook install a fixed hook, which runs the commands in one of these.
_HOOK_MANAGERS = (".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml", "lefthook-local.yml")
_INTERPRETER = r"\.|source|(ba|da|z)?sh|python[\d.]*|node|perl|ruby"
_LARGEST_SCRIPT = 1 << 20

# A file is reduced to the set of facts that affect what runs, so that its versions can be compared.
Facts = set[str]
Digest = Callable[[bytes], Facts]


def _lines(data: bytes) -> Facts:
    """The facts of a script: each line, and the whole text, so that reordering lines counts as a change."""
    text = os.fsdecode(data)
    return {text, *filter(None, text.splitlines())} if text else set()


def _filter_attributes(data: bytes) -> Facts:
    return {line for line in os.fsdecode(data).splitlines() if re.search(r"\s[-!]?filter\b", line)}


def _read(path: str, limit: int = -1) -> bytes:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(limit)
    except OSError:
        pass
    return b""


class CommitPrograms:
    """The files that decide which programs a commit runs. Finding them does not run any of them."""

    def __init__(self, git: GitRunner, directories: Iterable[str]) -> None:
        """`directories` are those of the files to commit, whose attributes may choose a filter."""
        self._git = git
        self._digests: dict[str, Digest] = {}  # by absolute path
        self._hooks = {os.path.normpath(hooks := git.path_of("hooks")), os.path.realpath(hooks)}
        if os.path.basename(hooks) == "_":  # husky's own hooks run those in the directory above
            self._hooks.add(os.path.dirname(os.path.realpath(hooks)))
        self._add_configuration(directories)
        for directory in filter(os.path.isdir, self._hooks):
            for path in (os.path.join(directory, name) for name in os.listdir(directory)):
                if self._digest_of(path) and os.path.isfile(path):
                    self._add_script(path)
                    for name in _HOOK_MANAGERS:
                        self._add(os.path.join(git.top, name), _lines)

    def _add(self, path: str, digest: Digest) -> None:
        beside = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        self._digests |= {beside: digest, os.path.realpath(path): digest}

    def _add_configuration(self, directories: Iterable[str]) -> None:
        git = self._git
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        files = {git.path_of("config"), os.path.expanduser("~/.gitconfig"), f"{home}/git/config"}
        attributes = {git.path_of("info/attributes"), f"{home}/git/attributes", f"{git.top}/.gitattributes"}
        attributes |= set(
            filter(os.path.exists, (f"{git.top}/{each}/.gitattributes" for each in directories))
        )
        has_filters = False
        listed = records(git.run("config", "--list", "--show-origin", "-z", as_configured=True))
        for origin, entry in zip(listed[::2], listed[1::2], strict=True):
            key, _, value = entry.partition("\n")
            file = os.path.join(git.top, origin.removeprefix("file:"))
            files |= {file} if origin.startswith("file:") else set()
            has_filters |= key.startswith("filter.")
            if re.fullmatch(_NAMES_A_PROGRAM, key):
                self._add_commands(value)
            elif re.fullmatch(_NAMES_A_FILE, key):
                files.add(os.path.join(os.path.dirname(file), os.path.expanduser(value)))
            elif key == "core.attributesfile":
                attributes.add(os.path.join(git.top, os.path.expanduser(value)))
        for file in files:
            self._add(file, self._settings)
        for file in attributes if has_filters else ():
            self._add(file, _filter_attributes)

    def _settings(self, data: bytes) -> Facts:
        entries = records(
            self._git.attempt("config", "--file", "-", "--no-includes", "--list", "-z", given=data).stdout
        )
        return {entry for entry in entries if re.fullmatch(_DECIDES_WHAT_RUNS, entry.partition("\n")[0])}

    def _add_script(self, path: str) -> None:
        is_new = os.path.realpath(path) not in self._digests
        self._add(path, _lines)
        if is_new and b"\0" not in (text := _read(path, _LARGEST_SCRIPT)):
            self._add_commands(os.fsdecode(text), os.path.dirname(path))

    def _add_commands(self, text: str, beside: str = "") -> None:
        """Adds the scripts that shell code runs by name: executables, and what it gives to an interpreter."""
        for line in text.splitlines():
            words = [] if line.lstrip().startswith("#") else re.findall(r"[\w.~/@+-]+", line)
            for before, word in zip(["", *words], words, strict=False):
                # `$(dirname "$0")/lib.sh` leaves a word that starts with a slash.
                places = {os.path.expanduser(word), word.lstrip("/"), os.path.join(beside, word.lstrip("/"))}
                for path in filter(os.path.isfile, (os.path.join(self._git.top, each) for each in places)):
                    is_run = os.access(path, os.X_OK) or re.fullmatch(_INTERPRETER, os.path.basename(before))
                    if is_run or path.endswith(".sh"):
                        self._add_script(path) if is_within(path, self._git.top) else self._add(path, _lines)
                if not before and (found := shutil.which(word)):
                    self._add(os.path.abspath(found), _lines)

    def _digest_of(self, path: str) -> Digest | None:
        is_hook = any(is_within(path, directory) for directory in self._hooks)
        if is_hook and not re.fullmatch(_NOT_RUN_BY_COMMIT, os.path.basename(path)):
            return _lines
        return self._digests.get(path)

    def changed_by_agents(self, client: past_results.Service, status: api.Status) -> list[api.Problem]:
        """The files that an agent changed. A change that was since undone or edited away does not count."""
        workspace = status["workspace"]
        roots = [workspace, *(root["path"] for root in status["roots"])]
        paths = [
            os.path.relpath(path, workspace)
            for path in sorted({*self._digests, *self._hooks})
            if any(is_within(path, root) for root in roots)
        ]
        found: dict[str, str] = {}
        for turn in client.call("log", {"paths": paths, "n": 0})["turns"] if paths else ():
            if turn["marked"] or turn["session"]:
                for path in self._changed_in(client, workspace, turn):
                    found.setdefault(path, f"turn {turn['id']} changed it, and it decides what git runs")
        return [{"path": path, "reason": reason} for path, reason in sorted(found.items())]

    def _changed_in(self, client: past_results.Service, workspace: str, turn: api.Turn) -> Iterator[str]:
        changes: list[api.Change] = client.call("show", {"ref": turn["id"], "paths": turn["paths"]})[
            "changes"
        ]
        for change in changes:
            for name in {change["path"], change.get("from", change["path"])}:
                path = os.path.normpath(os.path.join(workspace, name))
                if not (digest := self._digest_of(path)) or (turn["undone"] and digest is _lines):
                    continue
                if change["type"] == "directory":
                    is_changed = change["kind"] == "renamed"
                else:
                    is_changed = _still_has_an_effect(client, turn["id"], change, name, path, digest)
                if is_changed:
                    yield name


def _still_has_an_effect(
    client: past_results.Service, turn: int, change: api.Change, name: str, path: str, digest: Digest
) -> bool:
    """Whether the file still has something that the turn added, or lacks something that it removed."""
    if change["type"] == "symlink" and change["kind"] != "deleted":
        return os.path.islink(path)
    old_bit, new_bit = (
        int(mode or "0", 8) & 0o100 for mode in (change.get("old_mode"), change.get("new_mode"))
    )
    was_switched = change["kind"] in ("metadata", "modified") and digest is _lines and old_bit != new_bit
    if was_switched and os.path.exists(path) and os.stat(path).st_mode & 0o100 == new_bit:
        return True
    try:
        before, after = (digest(_saved(client, turn, name, is_after)) for is_after in (False, True))
    except CowfsError as error:
        if error.code != "unavailable":
            raise
        return True  # Its contents have expired, so nothing shows that the change was harmless.
    now = digest(_read(path))
    if digest is _lines and now == before:
        return False
    removed = before - after - now
    # Any later edit of a script also removes the fact that is its whole text.
    return bool((after - before) & now) or any(digest is not _lines or "\n" not in fact for fact in removed)


def _saved(client: past_results.Service, turn: int, path: str, after: bool) -> bytes:
    data = b""
    try:
        while True:
            page = client.call("cat", {"ref": turn, "path": path, "after": after, "offset": len(data)})
            data += base64.b64decode(page["data"])
            if page["eof"]:
                return data
    except CowfsError as error:
        if error.code != "no_such_path":
            raise
    return b""
