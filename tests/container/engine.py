"""Podman with storage of its own, and the project's image built on a Debian made by debootstrap."""

import fcntl
import functools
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
    """Runs the command, and asserts that it exits with `status` unless that is None."""
    command = [*PODMAN, *map(str, arguments)]
    done = subprocess.run(
        command, env=_ENVIRONMENT, capture_output=True, text=True, timeout=timeout, **options
    )
    assert status is None or done.returncode == status, (done.returncode, done.stdout, done.stderr)
    return done


def _make_base():
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", f"{scratch}/root"], check=True)
        # Nothing here need outlast a crash, and dpkg would sync every file that a build installs.
        Path(scratch, "root/etc/dpkg/dpkg.cfg.d/unsafe-io").write_text("force-unsafe-io\n")
        shutil.rmtree(f"{scratch}/root/var/cache/apt")
        subprocess.run(["tar", "cf", f"{scratch}/root.tar", "-C", f"{scratch}/root", "."], check=True)
        podman("import", f"{scratch}/root.tar", BASE)


def pip_settings():
    """Flags that give pip this machine's index and certificates, which it needs behind a mirror."""
    return [f"-v={CACHE}/certificates.pem:/run/certificates.pem:ro", f"-v={CACHE}/pip.conf:/etc/pip.conf:ro"]


@functools.cache
def prepare(with_base=True):
    """Configures Podman and makes `BASE`. Tests in other processes may want it at the same moment."""
    CACHE.mkdir(parents=True, exist_ok=True)
    lines = ["[global]", "cert = /run/certificates.pem"]
    if index := os.environ.get("PIP_INDEX_URL"):
        lines.append(f"index-url = {index}")
    files = {
        "containers.conf": _CONFIGURATION,
        "pip.conf": "\n".join(lines) + "\n",
        "certificates.pem": Path(ssl.get_default_verify_paths().cafile).read_text(),
    }
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, text in files.items():
            (CACHE / "new").write_text(text)
            (CACHE / "new").rename(CACHE / name)
        if with_base and podman("image", "exists", BASE, status=None).returncode:
            _make_base()


def build(tag, *arguments):
    """Builds on `BASE`, which the Dockerfile takes as its argument of that name."""
    prepare()
    # Only Docker's image format has a place for a health check.
    flags = ["--format=docker", "--layers", "--pull-never", "--isolation=chroot", "--network=host"]
    podman("build", *flags, *pip_settings(), f"--build-arg=BASE={BASE}", "-t", tag, *arguments, timeout=1500)


def build_image():
    build(IMAGE, CHECKOUT)


def bare_system(top, *folders):
    """A root filesystem for `--rootfs` that shares this machine's /usr. It has the user dev, 1000."""
    for folder in ("/etc", "/tmp", "/usr", *folders):
        Path(f"{top}{folder}").mkdir(parents=True, exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (top / name).symlink_to(f"usr/{name}")
    (top / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\ndev:x:1000:1000::/home/dev:/bin/bash\n")
    (top / "etc/group").write_text("root:x:0:\ndev:x:1000:\n")
    (top / "etc/machine-id").write_text("0123456789abcdef" * 2 + "\n")
    (top / "etc/mtab").symlink_to("/proc/self/mounts")
    return top
