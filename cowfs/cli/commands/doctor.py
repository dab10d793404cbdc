"""`doctor`: checks what this machine needs for a mount, and then tries one on a scratch directory."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, TypedDict

from cowfs import settings, toolchains
from cowfs.agents.install import health
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.output import mount_warnings
from cowfs.cli.output.phrases import shell_word
from cowfs.client import Client
from cowfs.daemon import enabled, launch
from cowfs.daemon.system import broker_client, locations
from cowfs.errors import CowfsError
from cowfs.locate import find_mount, mounts
from cowfs.protocol import api

_CONTAINER_FLAGS = "--device /dev/fuse --cap-add SYS_ADMIN --security-opt apparmor=unconfined"
_SCRATCH = ".cowfs-doctor-"
_APPARMOR_PROFILE = "/etc/apparmor.d/fusermount3"  # Ubuntu has it from 25.04 on.
# By the ID or ID_LIKE of os-release(5).
_INSTALL_LINES = {
    "debian": "apt-get install fuse3 libfuse3-dev pkg-config gcc python3-dev python3-venv diffutils",
    "fedora": "dnf install fuse3 fuse3-devel pkgconf-pkg-config gcc python3-devel diffutils",
    "arch": "pacman -S --needed fuse3 pkgconf gcc diffutils",
    "suse": "zypper install fuse3 fuse3-devel pkg-config gcc python3-devel diffutils",
}


class Finding(TypedDict):
    """The result of one check, with the advice for fixing it."""

    name: str
    state: Literal["ok", "warning", "problem"]
    detail: str
    fix: str


@command("doctor", "", "say what this machine lacks to mount")
def doctor(call: Invocation) -> int:
    """It checks FUSE, the libraries, the settings and this project's tools, and tries a real mount.
    It also checks that each installed harness has current hooks, and calls them.
    """
    findings = [_device(), _fusermount(), _libraries(), _settings(call), _state_home(), _diff3()]
    findings += _c_library()
    findings += _dead_mounts()
    findings += _tools(call.directory)
    findings += _containers(_workspace_at(call.directory))
    if _has_no_problem(findings):
        findings += _trial_mount(_workspace_at(call.directory))
    for each in health.check(call.directory):
        findings.append(
            _warning(each.name, each.detail, each.fix) if each.fix else _ok(each.name, each.detail)
        )
    ok = _has_no_problem(findings)
    if call.json:
        call.print_json({"ok": ok, "checks": findings, "install": install_line()})
        return 0 if ok else 1
    for finding in findings:
        style = {"ok": "green", "warning": "yellow", "problem": "red"}[finding["state"]]
        call.out.line((f"{finding['state']:9}", style), f"{finding['name']:13}{finding['detail']}")
        if finding["fix"]:
            call.out.line(" " * 9, ("fix:", "cyan"), " " * 9, finding["fix"])
    call.out.line("This machine can mount." if ok else "This machine cannot mount yet.")
    return 0 if ok else 1


def _has_no_problem(findings: list[Finding]) -> bool:
    return all(finding["state"] != "problem" for finding in findings)


def _ok(name: str, detail: str) -> Finding:
    return Finding(name=name, state="ok", detail=detail, fix="")


def _problem(name: str, detail: str, fix: str) -> Finding:
    return Finding(name=name, state="problem", detail=detail, fix=fix)


def _warning(name: str, detail: str, fix: str = "") -> Finding:
    return Finding(name=name, state="warning", detail=detail, fix=fix)


def _as_root(command: str) -> str:
    return command if os.geteuid() == 0 else f"sudo {command}"


def install_line() -> str:
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        for name in (release["ID"], *release.get("ID_LIKE", "").split()):
            if name in _INSTALL_LINES:
                return _as_root(_INSTALL_LINES[name])
    return "install libfuse 3 with its headers and fusermount3, pkg-config, a C compiler and diffutils"


def _fix_outside_or_in_a_container(outside: str) -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "give the container `securityContext: {privileged: true}`, or SYS_ADMIN and a /dev/fuse plugin"
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return f"start the container with {_CONTAINER_FLAGS}"
    return f"{outside}; a container needs {_CONTAINER_FLAGS}"


def _c_library() -> Iterator[Finding]:
    with suppress(OSError, ValueError):
        if os.confstr("CS_GNU_LIBC_VERSION"):
            return
    fix = "use a distribution or an image with glibc, such as Debian; docs/containers.md has an image"
    yield _problem("C library", "is not glibc, and cowfs does not support musl, as on Alpine", fix)


def _device() -> Finding:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        remedy = "chmod 666 /dev/fuse" if isinstance(error, PermissionError) else "modprobe fuse"
        fix = _fix_outside_or_in_a_container(_as_root(remedy))
        return _problem("/dev/fuse", f"cannot be opened: {error.strerror}", fix)
    return _ok("/dev/fuse", f"can be opened, on Linux {platform.release()}")


def _fusermount() -> Finding:
    if path := shutil.which("fusermount3"):
        return _ok("fusermount3", path)
    severity = _warning if os.geteuid() == 0 else _problem
    return severity("fusermount3", "is not on PATH, and only root can mount without it", install_line())


def _diff3() -> Finding:
    if path := shutil.which("diff3"):
        return _ok("diff3", path)
    return _warning("diff3", "is not on PATH, and --merge needs it", install_line())


def _libraries() -> Finding:
    # In a process of its own, as a library built for another libfuse may crash on import.
    code = "import lmdb, trio, pyfuse3; print(pyfuse3.__version__)"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, cwd="/")
    if done.returncode == 0:
        return _ok("pyfuse3", f"{done.stdout.strip()}, on Python {platform.python_version()}")
    cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return _problem("pyfuse3", f"cannot be loaded: {cause}", f"{install_line()}, then install cowfs again")


def _settings(call: Invocation) -> Finding:
    directory = call.directory
    try:
        settings.load(directory, {})
    except CowfsError as error:
        return _problem("settings", error.message, error.hint)
    path = settings.config_path()
    return _ok("settings", path if os.path.exists(path) else f"no file at {path}, which is optional")


def _state_home() -> Finding:
    home = nearest = settings.state_home()
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK):
        return _ok("stores", f"under {home}")
    fix = "set COWFS_HOME to a directory that you can write, outside any workspace"
    return _problem("stores", f"cannot be made under {home}: {nearest} is not a writable directory", fix)


def _dead_mounts() -> Iterator[Finding]:
    for mount in mounts():
        with suppress(CowfsError):  # Another user's mount.
            if not launch.is_alive(mount):
                yield _warning("dead mount", mount.workspace, f"cowfs mount {shell_word(mount.workspace)}")


def _tools(directory: str) -> Iterator[Finding]:
    for remedy in toolchains.remedies(_workspace_at(directory), directory):
        if remedy.is_needed or (os.path.exists(f"{directory}/uv.lock") and remedy.tool == "uv"):
            yield _warning(remedy.tool, remedy.trouble, remedy.fix)


def _containers(workspace: str) -> Iterator[Finding]:
    if os.geteuid() == 0 or not (file := mount_warnings.container_file(workspace)):
        return
    if locations.holding(workspace):
        yield _ok("containers", "can use this project, as its daemon is root")
    elif _lets_others_in(workspace):
        yield _ok("containers", "can enter the mount, and the files that they make are yours")
    else:
        yield _warning(
            "containers", mount_warnings.containers_shut_out(file), broker_client.enabling_command(workspace)
        )


def _lets_others_in(workspace: str) -> bool:
    """Whether `allow_other` is on: in the running mount, or else in the settings for the next one."""
    with suppress(CowfsError):
        if not find_mount(workspace):
            return settings.load(workspace, enabled.with_flags(workspace, {})).allow_other
        with Client(workspace) as client:
            return bool(client.status()["settings"]["allow_other"])
    return False


def _workspace_at(directory: str) -> str:
    """Returns the workspace mounted around `directory`, or else the one that `enable` would choose."""
    mount = find_mount(directory)
    return mount.workspace if mount else toolchains.repository_of(directory) or directory


def _scratch_near(workspace: str) -> str | None:
    """Makes a scratch directory as close to the workspace as possible, since whether a mount is allowed
    depends on its path and on the filesystem that it covers.
    """
    parent = os.path.dirname(workspace)
    with suppress(OSError):
        if find_mount(workspace) or os.stat(parent).st_dev == os.stat(workspace).st_dev:
            return tempfile.mkdtemp(prefix=_SCRATCH, dir=parent)
    with suppress(OSError):
        if not find_mount(workspace):
            return tempfile.mkdtemp(prefix=_SCRATCH, dir=workspace)
    return None


def _try_mounting(directory: str) -> api.Status | CowfsError:
    """Mounts and unmounts an empty scratch directory, and then removes it."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH) as scratch:
        try:
            flags = {"store": f"{scratch}/store", "socket": f"{scratch}/socket"}
            status = launch.mount(directory, flags, transient=True)
            launch.unmount(directory, force=True)
        except CowfsError as error:
            return error
        finally:
            with suppress(OSError):
                os.rmdir(directory)
    return status


def _try_in_the_temp_directory() -> api.Status | CowfsError:
    return _try_mounting(os.path.realpath(tempfile.mkdtemp(prefix=_SCRATCH)))


def _fix_for_a_place(workspace: str, cause: str) -> str:
    move = "move the project under your home directory"
    if "mounting over filesystem type" in cause:
        return f"fusermount3 will not cover this kind of filesystem, such as WSL2's /mnt/c: {move}"
    if "Permission denied" in cause and os.path.exists(_APPARMOR_PROFILE):
        place = '"' + re.sub(r'[][\\"*?{}^@]', r"\\\g<0>", workspace) + '/{,**/}"'
        rules = shell_word(f"mount fstype=fuse.cowfs -> {place}, umount {place},")
        return (
            f"AppArmor allows FUSE mounts in a few places only: {move}, or run: echo {rules} | "
            f"sudo tee -a /etc/apparmor.d/local/fusermount3 && sudo apparmor_parser -r {_APPARMOR_PROFILE}"
        )
    return f"mounting works in {tempfile.gettempdir()}, so it is this place that is refused: {move}"


def _trial_mount(workspace: str) -> Iterator[Finding]:
    near = _scratch_near(workspace)
    outcome = _try_mounting(near) if near else _try_in_the_temp_directory()
    if isinstance(outcome, CowfsError):
        if near and not isinstance(_try_in_the_temp_directory(), CowfsError):
            yield _problem("trial mount", outcome.message, _fix_for_a_place(workspace, outcome.message))
        else:
            yield _problem("trial mount", outcome.message, _fix_outside_or_in_a_container(outcome.hint))
        return
    where = os.path.dirname(near) if near else tempfile.gettempdir()
    yield _ok("trial mount", f"worked in {where}, {'' if outcome['accelerated'] else 'not '}accelerated")
    if not near and not find_mount(workspace):
        fix = "run `cowfs doctor` in your project"
        yield _warning("trial mount", f"was not tried at {workspace}, where you cannot write", fix)
    for warning in outcome["warnings"]:
        yield _warning("trial mount", warning)
