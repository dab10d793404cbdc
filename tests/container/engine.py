"""Podman with storage of its own, and the project's image built on a Debian made by debootstrap."""

import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cowfs-tests" / "podman"
BASE, IMAGE = "localhost/cowfs-base", "localhost/cowfs"
# crun refuses hybrid cgroups, and there may be no systemd.
PODMAN = [
    *("podman", f"--root={CACHE}/storage", "--runroot=/run/cowfs-tests-podman"),
    *("--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"),
]
# Podman's own limits are higher than a root without CAP_SYS_RESOURCE may set.
_CONFIGURATION = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "none"
[engine]
pull_policy = "never"
"""
_ENVIRONMENT = {**os.environ, "CONTAINERS_CONF": str(CACHE / "containers.conf")}


def spawn(*arguments, **options):
    return subprocess.Popen([*PODMAN, *map(str, arguments)], env=_ENVIRONMENT, **options)


def podman(*arguments, status=0, timeout=100, **options):
    """Requires `status`, unless that is None."""
    command = [*PODMAN, *map(str, arguments)]
    done = subprocess.run(
        command, env=_ENVIRONMENT, capture_output=True, text=True, timeout=timeout, **options
    )
    assert status is None or done.returncode == status, (done.returncode, done.stdout, done.stderr)
    return done


def _make_base():
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", f"{scratch}/root"], check=True)
        subprocess.run(["tar", "cf", f"{scratch}/root.tar", "-C", f"{scratch}/root", "."], check=True)
        podman("import", f"{scratch}/root.tar", BASE)


def _lend_pip_settings():
    """Behind a mirror or a proxy, pip needs this machine's index and certificates while it builds."""
    shutil.copyfile(ssl.get_default_verify_paths().cafile, CACHE / "certificates.pem")
    lines = ["[global]", "cert = /run/certificates.pem"]
    if index := os.environ.get("PIP_INDEX_URL"):
        lines.append(f"index-url = {index}")
    (CACHE / "pip.conf").write_text("\n".join(lines) + "\n")
    return [f"-v={CACHE}/certificates.pem:/run/certificates.pem:ro", f"-v={CACHE}/pip.conf:/etc/pip.conf:ro"]


def build_image():
    CACHE.mkdir(parents=True, exist_ok=True)
    (CACHE / "containers.conf").write_text(_CONFIGURATION)
    if podman("image", "exists", BASE, status=None).returncode:
        _make_base()
    # Only Docker's image format has a place for a health check.
    flags = ["--format=docker", "--layers", "--pull-never", "--isolation=chroot", "--network=host"]
    podman(
        "build",
        *flags,
        *_lend_pip_settings(),
        f"--build-arg=BASE={BASE}",
        "-t",
        IMAGE,
        CHECKOUT,
        timeout=1500,
    )
