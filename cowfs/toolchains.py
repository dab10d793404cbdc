"""Programs that notice a mount's boundary, and the variables with which they work as they do without it.

The kernel refuses a hard link between two mounts, and git stops looking for a repository at one. bun and
cargo need nothing. A hook imports this, so it imports little.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from itertools import islice

from cowfs.locate import is_within

_PNPM_RECORD = "node_modules/.modules.yaml"
_PNPM_MARKERS = ("pnpm-lock.yaml", "pnpm-workspace.yaml", _PNPM_RECORD)
_OTHER_LOCKFILES = ("package-lock.json", "yarn.lock", "bun.lock", "bun.lockb")
_UV_MARKERS = ("uv.lock", "pyproject.toml", "requirements.txt", ".venv")
# pnpm 9 and 10 read the first. The second is the prefix of pnpm's own.
_PNPM_VARIABLES = ("npm_config_store_dir", "pnpm_config_store_dir")
_MOST_FOLDERS = 100
_MOST_BYTES = 4 << 20


class Remedy:
    """A tool's trouble inside a mount, and the variables that avoid it."""

    def __init__(self, tool: str, trouble: str, fix: str, variables: dict[str, str], is_needed: bool) -> None:
        self.tool = tool
        self.trouble = trouble
        # One line that tells a person how to fix it permanently.
        self.fix = fix
        self.variables = variables
        # Whether the tool fails in this project without the variables.
        self.is_needed = is_needed


def remedies(workspace: str, directory: str) -> list[Remedy]:
    """Returns the remedies for a program that starts in `directory`.

    Variables that the user has set are left alone.
    """
    found = (_git(workspace), _pnpm(workspace, directory), _uv(workspace, directory))
    return [remedy for remedy in found if remedy]


def variables(workspace: str, directory: str) -> dict[str, str]:
    return {name: value for each in remedies(workspace, directory) for name, value in each.variables.items()}


def as_exports(settings: dict[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())


def _upward(directory: str) -> Iterator[str]:
    yield directory
    while directory != "/":
        yield (directory := os.path.dirname(directory))


def repository_of(directory: str) -> str | None:
    """The top of the git work tree that holds a real path."""
    for top in _upward(directory):
        if os.path.isfile(f"{top}/.git") or os.path.exists(f"{top}/.git/HEAD"):
            return top
    return None


def repository_around(workspace: str) -> str | None:
    """The repository of which the workspace is only a part."""
    top = repository_of(workspace)
    return None if top == workspace else top


def _git(workspace: str) -> Remedy | None:
    name = "GIT_DISCOVERY_ACROSS_FILESYSTEM"
    if name in os.environ or not (top := repository_around(workspace)):
        return None
    fix = f"cowfs enable {shlex.quote(top)}, in place of this mount; or export {name}=1"
    return Remedy("git", f"cannot find the repository {top} from inside the mount", fix, {name: "1"}, True)


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            return file.read(_MOST_BYTES)
    except OSError:
        return ""


def _home(variable: str, default: str) -> str:
    return os.environ.get(variable) or os.path.expanduser(default)


def _projects(workspace: str, directory: str) -> Iterator[str]:
    """Yields directories that may hold a package: this one, its parents, and a limited number up to two
    levels down, such as `apps/web`.
    """
    yield from (folder for folder in _upward(directory) if is_within(folder, workspace))
    children = list(islice(_folders(directory), _MOST_FOLDERS))
    yield from children
    yield from islice((folder for child in children for folder in _folders(child)), _MOST_FOLDERS)


def _folders(directory: str) -> Iterator[str]:
    try:
        with os.scandir(directory) as entries:
            for entry in islice(entries, 2 * _MOST_FOLDERS):
                if (
                    entry.name[0] != "."
                    and entry.name != "node_modules"
                    and entry.is_dir(follow_symlinks=False)
                ):
                    yield entry.path
    except OSError:
        return


def _pnpm(workspace: str, directory: str) -> Remedy | None:
    """pnpm keeps a store on each mount that it cannot hard-link into, and refuses to change stores."""
    if any(name.lower() in _PNPM_VARIABLES for name in os.environ):
        return None
    home = os.environ.get("PNPM_HOME") or f"{_home('XDG_DATA_HOME', '~/.local/share')}/pnpm"
    is_installed = os.path.isdir(home) or shutil.which("pnpm")
    folders = _projects(workspace, directory) if is_installed else (directory, workspace)
    project = next((f for f in folders if any(os.path.exists(f"{f}/{m}") for m in _PNPM_MARKERS)), None)
    # npm 11 warns of the variable, so it is kept from projects that have chosen another tool.
    if not project and (
        not is_installed or any(os.path.exists(f"{directory}/{n}") for n in _OTHER_LOCKFILES)
    ):
        return None
    configured = _configured_store(project or directory)
    if configured and not configured.startswith("~"):  # One under `~/` is subject to the same test.
        return None
    used = _value("storeDir", _text(f"{project}/{_PNPM_RECORD}")) if project else ""
    if is_used := os.path.isabs(used) and "\0" not in used and os.path.isdir(used):
        store = os.path.dirname(used)  # Less the `v3` that pnpm appends.
    else:
        store = os.path.expanduser(configured) or f"{home}/store"
    if store == f"{workspace}/.pnpm-store":
        return None
    trouble = "stops with ERR_PNPM_UNEXPECTED_STORE" if is_used else "would start a store in the workspace"
    fix = f"pnpm config set --global store-dir {shlex.quote(store)}"
    return Remedy(
        "pnpm", f"{trouble} under a mount", fix, dict.fromkeys(_PNPM_VARIABLES, store), bool(project)
    )


def _configured_store(project: str) -> str:
    own = f"{_home('XDG_CONFIG_HOME', '~/.config')}/pnpm"
    files = [f"{project}/pnpm-workspace.yaml", f"{project}/.npmrc", os.path.expanduser("~/.npmrc")]
    values = (
        _value("store-dir|storeDir", _text(path)) for path in [*files, f"{own}/rc", f"{own}/config.yaml"]
    )
    return next(filter(None, values), "")


def _value(names: str, text: str) -> str:
    """Of a setting on a line of its own, in INI, TOML, YAML or JSON."""
    found = re.search(rf"""^[ \t]*"?(?:{names})"?[ \t]*[:=](.*)""", text, re.MULTILINE)
    return found[1].strip().removesuffix(",").strip("\"'") if found else ""


def _uv(workspace: str, directory: str) -> Remedy | None:
    is_python = any(os.path.exists(f"{top}/{name}") for top in {workspace, directory} for name in _UV_MARKERS)
    if "UV_LINK_MODE" in os.environ or not is_python or not shutil.which("uv"):
        return None
    own = f"{_home('XDG_CONFIG_HOME', '~/.config')}/uv/uv.toml"
    if any(
        _value("link-mode", _text(path))
        for path in (f"{workspace}/uv.toml", f"{workspace}/pyproject.toml", own)
    ):
        return None
    trouble = "cannot hard-link from its cache under a mount, so it copies, with a warning"
    return Remedy("uv", trouble, "export UV_LINK_MODE=copy", {"UV_LINK_MODE": "copy"}, False)
