"""Makes root a copy of this installation, since the user may be able to change the one that was run."""

import os
import re
import shutil
import stat
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import cowfs
from cowfs.errors import CowfsError
from cowfs.settings import places_on_the_way

# Prints each file that a daemon loads, and each directory that it would look in.
_PROBE = """
import os, sys, cowfs.daemon.main, cowfs.daemon.system.handler
modules = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
mapped = [line.rstrip("\\n").split(None, 5)[-1] for line in open("/proc/self/maps")]
paths = filter(None, [sys.executable, *sys.path, *modules, *mapped])
sys.stdout.buffer.write(b"\\0".join(os.fsencode(path) for path in paths if path.startswith("/")))
"""
_INSTALL_AGAIN = "install cowfs on the system's Python: `pipx install --force --python /usr/bin/python3 ...`"


def install(target: Path) -> None:
    """Replaces the copy at `target`, unless the new one would depend on anything that is not root's alone."""
    _require_only_root_can_write([os.path.realpath(sys.executable), sys.base_prefix, str(target.parent)])
    new, old = target.with_suffix(".new"), target.with_suffix(".old")
    try:
        venv.create(new, clear=True, symlinks=True)
        libraries = Path(sysconfig.get_path("purelib", "venv", {"base": new}))
        for source, name in _files():
            (libraries / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, libraries / name)
        probe = subprocess.run([new / "bin/python", "-I", "-c", _PROBE], capture_output=True, env={}, cwd="/")
        if probe.returncode:
            cause = os.fsdecode(probe.stderr).strip().rpartition("\n")[2]
            raise CowfsError("unavailable", f"root's copy of cowfs does not start: {cause}", _INSTALL_AGAIN)
        _require_only_root_can_write(os.fsdecode(probe.stdout).split("\0"))
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)


def _files() -> Iterator[tuple[Path, Path]]:
    """Yields each file to copy, with its path in site-packages.

    It omits .pth files, which could lead back to the user's directories.
    """
    package = Path(cowfs.__file__).parent
    found = [(path, path.relative_to(package.parent)) for path in package.rglob("*")]
    for distribution in _dependencies("cowfs", {}).values():
        found += [(Path(file.locate()), Path(file)) for file in distribution.files or ()]
    for source, name in found:
        is_inside = not name.is_absolute() and ".." not in name.parts
        if is_inside and name.suffix not in (".pyc", ".pth") and source.is_file():
            yield source, name


def _dependencies(name: str, found: dict[str, metadata.Distribution]) -> dict[str, metadata.Distribution]:
    """The installed dependencies of `name`, recursively. Missing ones are for another platform or Python."""
    for requirement in metadata.requires(name) or ():
        needed = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
        if "extra" not in requirement.partition(";")[2] and needed not in found:
            for distribution in list(metadata.distributions(name=needed))[:1]:
                found[needed] = distribution
                _dependencies(needed, found)
    return found


def _require_only_root_can_write(paths: list[str]) -> None:
    for place in sorted({place for path in set(paths) for place in places_on_the_way(path)}):
        try:
            info = os.lstat(place)
        except FileNotFoundError:
            continue
        is_open = info.st_mode & 0o022 and not stat.S_ISLNK(info.st_mode) and not info.st_mode & stat.S_ISVTX
        if info.st_uid != 0 or is_open:
            message = f"a root daemon would run code from {place}, which a user other than root can change"
            raise CowfsError("forbidden", message, _INSTALL_AGAIN)
