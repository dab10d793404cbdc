"""`cowfs install dsh`, `cowfs uninstall dsh`, and what `cowfs doctor` asks about the plugin.

A profile gets what `dsh plugin add ./cowfs` would give it, without pnpm. The bundle is copied, not linked,
because DSH refuses to boot once a bundle is missing, as it would be after cowfs is removed or moved.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal, TypedDict

from cowfs.agents import installed
from cowfs.agents.harnesses import HARNESSES
from cowfs.agents.tools import catalogue
from cowfs.agents.wording import printable
from cowfs.errors import CowfsError

PACKAGE = "dsh-cowfs"
_BUNDLE = Path(__file__).with_name("bundle")
_CLIENT_PARTS = ("api", "common", "host", "plan", "chat", "quarantine", "start")
_SHIPPED_PROFILES = ("headless", "web")
_PLANNED = {"installed": "would install", "updated": "would update", "removed": "would remove"}
_TESTED_WITH = HARNESSES["dsh"].tested_with
_VERSIONS = (
    f"The plugin was run with DSH {_TESTED_WITH}. For 0.1.2 to 0.2 it follows DSH's source, and was not run: "
    "after a first prompt there, check it with `cowfs doctor`."
)

Outcome = Literal["installed", "updated", "removed", "unchanged"]


class ProfileResult(TypedDict):
    """What installing or uninstalling did to one profile."""

    profile: str
    path: str
    outcome: Outcome


class Profile:
    """A DSH profile's directory, and the places in it that the plugin occupies."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = directory / "package.json"
        self.copy = directory / PACKAGE
        self.link = directory / "node_modules" / PACKAGE

    def create(self) -> None:
        """Has DSH create the profile, since only DSH knows which bundles a profile starts with."""
        command = ["dsh", "--profile", self.directory.name, "--dump-default-config"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if not self.manifest.exists():
            cause = done.stderr.strip()[-500:]
            raise CowfsError("unavailable", f"dsh did not create {self.manifest}: {cause}", "start DSH once")

    def read(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self.manifest.read_bytes())
            bundles, dependencies = manifest["dsh"]["profile"]["bundles"], manifest.get("dependencies", {})
            if isinstance(bundles, list) and isinstance(dependencies, dict):
                return manifest
        except (ValueError, RecursionError) as error:
            raise self._unreadable(f"is not valid JSON: {error}") from None
        except (KeyError, TypeError):
            pass
        raise self._unreadable("needs a list at dsh.profile.bundles, and an object at dependencies")

    def _unreadable(self, cause: str) -> CowfsError:
        return CowfsError("bad_setting", f"{self.manifest} {cause}", "fix it, then run this again")

    def write(self, manifest: dict[str, Any]) -> None:
        if manifest != self.read():
            _replace(self.manifest, (json.dumps(manifest, indent=2, ensure_ascii=False) + "\n").encode())

    def copied_files(self) -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in self.copy.glob("*") if file.is_file()}

    def has_plugin(self) -> bool:
        """Whether the plugin was installed here, whatever has become of it since."""
        return self.link.is_symlink() or (self.copy / "installed.json").exists()

    def check(self) -> None:
        if self.manifest.exists():
            self.read()
        names = [path.name for path in self.copy.glob("[!.]*")]
        if self.copy.is_symlink() or (names and "installed.json" not in names):
            raise CowfsError("unavailable", f"{self.copy} was not written by cowfs", "move it away first")
        if self.link.exists() and not self.link.is_symlink():
            hint = f"`dsh plugin --profile {self.directory.name} remove {PACKAGE}` removes it"
            raise CowfsError("unavailable", f"{self.link} was not written by cowfs", hint)


def _replace(path: Path, data: bytes) -> None:
    """Replaces a file atomically. If it is a symlink, as into someone's dotfiles, its target is replaced."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".cowfs-", dir=target.parent) as staging:
        staged = Path(staging, target.name)
        staged.write_bytes(data)
        if target.exists():
            shutil.copymode(target, staged)
        staged.replace(target)


def _bundle_files() -> dict[str, bytes]:
    facts = {
        "command": [sys.executable, "-P", "-m", "cowfs"],
        "heard": installed.heard_record("dsh"),
        "tools": catalogue()["tools"],
    }
    files = {file.name: file.read_bytes() for file in _BUNDLE.iterdir() if file.is_file()}
    return {"installed.json": json.dumps(facts, indent=2).encode(), "client.js": _client(), **files}


def _client() -> bytes:
    """The browser half. DSH loads one classic script for each package, so its parts are joined into one."""
    style = json.dumps((_BUNDLE / "client/style.css").read_text("utf-8"))
    parts = [(_BUNDLE / f"client/{name}.js").read_text("utf-8") for name in _CLIENT_PARTS]
    body = "\n".join([f"const STYLE = {style};", *parts, "return { apply };"])
    return f'window.__ModuleLoader__.load({{ id: "{PACKAGE}", factory(require) {{\n{body}\n}} }});\n'.encode()


def _add(profile: Profile, dry_run: bool) -> Outcome:
    if not profile.manifest.exists():
        if dry_run:
            return "installed"
        profile.create()
    manifest, files, old_files = profile.read(), _bundle_files(), profile.copied_files()
    bundles = manifest["dsh"]["profile"]["bundles"]
    was_listed = PACKAGE in bundles
    bundles += [] if was_listed else [PACKAGE]
    # Without this entry, the next `dsh plugin add` would have pnpm prune the link.
    manifest.setdefault("dependencies", {})[PACKAGE] = f"link:{PACKAGE}"
    if manifest == profile.read() and files == old_files and profile.link.resolve() == profile.copy.resolve():
        return "unchanged"
    if not dry_run:
        profile.copy.mkdir(exist_ok=True)
        for name, data in files.items():
            _replace(profile.copy / name, data)
        for name in old_files.keys() - files.keys():
            (profile.copy / name).unlink()
        profile.link.parent.mkdir(exist_ok=True)
        profile.link.unlink(missing_ok=True)
        profile.link.symlink_to(os.path.relpath(profile.copy.resolve(), profile.link.parent.resolve()))
        profile.write(manifest)
    return "updated" if was_listed else "installed"


def _remove(profile: Profile, dry_run: bool) -> Outcome:
    if not profile.manifest.exists():
        return "unchanged"
    manifest = profile.read()
    settings = manifest["dsh"]["profile"]
    settings["bundles"] = [name for name in settings["bundles"] if name != PACKAGE]
    manifest.get("dependencies", {}).pop(PACKAGE, None)
    if manifest == profile.read() and not profile.copy.exists():
        return "unchanged"
    if not dry_run:
        profile.write(manifest)
        profile.link.unlink(missing_ok=True)
        if profile.copy.exists():
            shutil.rmtree(profile.copy)
    return "removed"


def _profiles_directory() -> Path:
    home = os.environ.get("DSH_HOME", "")
    return Path(home if home.strip() else "~/.dsh").expanduser().absolute() / "profiles"


def profiles_with_plugin() -> list[Profile]:
    manifests = sorted(_profiles_directory().glob("*/package.json"))
    return [profile for manifest in manifests if (profile := Profile(manifest.parent)).has_plugin()]


def fault() -> str | None:
    """Why DSH would not load the plugin as this cowfs installs it, if there is a reason."""
    try:
        profiles = profiles_with_plugin()
        for profile in profiles:
            if _add(profile, dry_run=True) != "unchanged":
                return f"{profile.copy} is out of date, or its profile no longer loads it"
    except CowfsError as error:
        return error.message
    except OSError as error:
        return f"cannot read {error.filename}: {error.strerror}"
    return None if profiles else f"no profile in {_profiles_directory()} has the plugin"


def _profiles(named: list[str], adding: bool) -> list[Profile]:
    parent = _profiles_directory()
    usable = {manifest.parent.name for manifest in parent.glob("*/package.json")}
    if not adding or shutil.which("dsh"):
        usable.update(_SHIPPED_PROFILES)
    start_it = "start DSH once, or put `dsh` on PATH; DSH_HOME says where its profiles are"
    if not usable:
        raise CowfsError("unavailable", f"DeepSeek Harness has no profile in {parent}", start_it)
    for name in set(named) - usable:
        hint = start_it if name in _SHIPPED_PROFILES else f"it has: {', '.join(sorted(usable))}"
        raise CowfsError("unavailable", f"DeepSeek Harness has no profile {name!r} in {parent}", hint)
    return [Profile(parent / name) for name in sorted(set(named) or usable)]


def run(action: str, profile_names: list[str], *, dry_run: bool, as_json: bool) -> int:
    """`action` is "install" or "uninstall". With no names, it applies to every profile."""
    change = _add if action == "install" else _remove
    try:
        profiles = _profiles(profile_names, adding=change is _add)
        for profile in profiles:
            profile.check()
        results = [
            ProfileResult(profile=each.directory.name, path=str(each.copy), outcome=change(each, dry_run))
            for each in profiles
        ]
    except OSError as error:
        message = f"cannot {action} the plugin: {error.filename}: {error.strerror}"
        raise CowfsError("unavailable", message, "fix that, then run this again") from None
    changed = not dry_run and any(result["outcome"] != "unchanged" for result in results)
    todo = ["Restart DSH if it is running."] if changed else []
    if changed and change is _add:
        todo.append("Start it with `cowfs run -- dsh web`, or press Mount in its window.")
    if change is _add:
        todo.append(_VERSIONS)
    if as_json:
        summary = {"harness": "dsh", "dry_run": dry_run, "tested_with": _TESTED_WITH}
        print(json.dumps({**summary, "profiles": results, "todo": todo}))
        return 0
    words = _PLANNED if dry_run else {}
    lines = [f"{words.get(result['outcome'], result['outcome'])} {result['path']}" for result in results]
    print("\n".join(map(printable, [*lines, *todo])))
    return 0
