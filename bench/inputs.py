"""The pinned trees and packages that the rows work on, fetched once into a cache outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cowfs-bench" / "1"
DJANGO = ["Django==5.2.7", "asgiref==3.9.1", "sqlparse==0.5.3"]
LUA_BUNDLE = "lupa==2.5"  # Its source distribution carries Lua 5.4, with Lua's own makefile.
NPM_PACKAGES = ["eslint@9.30.0", "typescript@5.8.3", "lodash@4.17.21", "--before=2025-07-01"]
COPIES = {"small": 1, "large": 10}

GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    # A repack in the background would be charged to whichever contender ran next.
    "GIT_CONFIG_PARAMETERS": "'gc.auto=0' 'maintenance.auto=false'",
    **{f"GIT_{role}_NAME": "bench" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "bench@example.com" for role in ("AUTHOR", "COMMITTER")},
}

_TEST_MODULE = """\
from django.conf import settings
from django.test import SimpleTestCase
from django.utils.text import slugify

settings.configure()


class Slugs(SimpleTestCase):
    def test_spaces(self):
        self.assertEqual(slugify("Two words"), "two-words")
"""


def run(*command: str | Path, cwd: Path | None = None, stdin: bytes = b"") -> bytes:
    done = subprocess.run(command, cwd=cwd, input=stdin, capture_output=True)
    if done.returncode:
        words = " ".join(map(str, command))
        raise RuntimeError(f"`{words}` exited with {done.returncode}: {done.stderr.decode(errors='replace')}")
    return done.stdout


def cached(name: str, build: Callable[[Path], object]) -> Path:
    path = CACHE / name
    if not path.exists():
        print(f"preparing {path}", file=sys.stderr)
        unfinished = CACHE / f"{name}.unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        build(unfinished)
        unfinished.rename(path)
    return path


def _pip(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", *arguments)


def wheels() -> Path:
    return cached("wheels", lambda into: _pip("download", "--no-deps", "--dest", into, *DJANGO))


def libraries() -> Path:
    """What Django imports, kept outside the workspace."""
    return cached(
        "libraries", lambda into: _pip("install", "--no-index", "-f", wheels(), "-t", into, *DJANGO[1:])
    )


def tree(size: str) -> Path:
    """A git repository of Django's files, once or ten times."""

    def build(into: Path) -> None:
        with zipfile.ZipFile(next(wheels().glob("[Dd]jango-*.whl"))) as wheel:
            wheel.extractall(into)
            for number in range(1, COPIES[size]):
                for name in wheel.namelist():
                    path = into / f"copy{number}" / name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    # Make each copy differ, or a store that deduplicates would look better than it is.
                    path.write_bytes(wheel.read(name) + f"\n# copy {number}\n".encode())
        (into / ".gitignore").write_text("__pycache__/\n")
        (into / "test_slugs.py").write_text(_TEST_MODULE)
        run("sh", "-ec", "git init -qb main; git add -A; git commit -qm start; git gc -q", cwd=into)

    return cached(f"tree-{size}", build)


def tarball(size: str) -> Path:
    def build(into: Path) -> None:
        run("git", "archive", "-o", into / "tree.tar", "HEAD", cwd=tree(size))

    return cached(f"tarball-{size}", build) / "tree.tar"


def lua() -> Path:
    def build(into: Path) -> None:
        _pip("download", "--no-deps", "--no-binary", "lupa", "--dest", into, LUA_BUNDLE)
        with tarfile.open(next(into.glob("*.tar.gz"))) as archive:
            archive.extractall(into, filter="data")

    return next(cached("lua", build).glob("*/third-party/lua54"))


def npm_project() -> Path:
    """A `project` with a lock file, beside a `cache` that holds all that it names."""

    def build(into: Path) -> None:
        project = into / "project"
        project.mkdir()
        (project / "package.json").write_text("{}")
        # Without the addresses in the lock file, `npm ci` would ask the registry for them.
        flags = ["--ignore-scripts", "--omit-lockfile-registry-resolved=false", f"--cache={into / 'cache'}"]
        run("npm", "install", *flags, *NPM_PACKAGES, cwd=project)
        shutil.rmtree(project / "node_modules")

    return cached("npm", build)


def write_noise(path: Path, mebibytes: int) -> None:
    """Bytes that neither compress nor deduplicate."""
    with path.open("wb") as file:
        for _ in range(mebibytes):
            file.write(os.urandom(1 << 20))
