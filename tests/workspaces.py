"""A scratch workspace with a real mount, and whole-tree comparison."""

import contextlib
import hashlib
import json
import os
import select
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

from cowfs import Client, CowfsError
from cowfs.linux.unmount import abort_connection
from cowfs.locate import find_mount, is_within, mounts

COWFS = str(Path(sys.executable).with_name("cowfs"))
COMMAND_SECONDS = int(os.environ.get("COWFS_TEST_COMMAND_SECONDS", 100))  # An emulated machine needs more.
GIT_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "test"), ("EMAIL", "test@example.com"))
}


def environment(root):
    """Variables that keep cowfs, and git, inside `root`."""
    return {
        "HOME": str(root / "home"),
        "COWFS_HOME": str(root / "state"),
        "XDG_CONFIG_HOME": str(root / "home/.config"),
        "XDG_RUNTIME_DIR": str(root / "run"),
        "PATH": f"{Path(COWFS).parent}:{os.environ['PATH']}",
        **GIT_IDENTITY,
    }


def manifest(directory, times=False, skip=()):
    """Everything that an undo must bring back, by path."""
    top = os.fsencode(directory)
    paths = []
    for parent, directories, files in os.walk(top):
        directories[:] = [name for name in directories if os.fsdecode(name) not in skip]
        paths += [os.path.join(parent, name) for name in directories + files]
    found, first_name = {}, {}
    for path in sorted(paths):
        name = os.path.relpath(path, top)
        info = os.lstat(path)
        keys = sorted(os.listxattr(path, follow_symlinks=False))
        facts = [stat.filemode(info.st_mode), info.st_uid, info.st_gid, info.st_rdev]
        facts.append([(key, os.getxattr(path, key, follow_symlinks=False)) for key in keys])
        if stat.S_ISLNK(info.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(info.st_mode):
            with open(path, "rb") as file:
                facts += [info.st_size, hashlib.file_digest(file, "sha256").hexdigest()[:16]]
        if not stat.S_ISDIR(info.st_mode):
            facts += [info.st_nlink, first_name.setdefault(info.st_ino, name)]
        if times:
            facts.append(info.st_mtime_ns)
        found[name] = facts
    return found


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def read_each(directory, read):
    """By path. A thread or a descriptor that goes from /proc after it was listed is left out."""
    found = {}
    for entry in Path(directory).iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found[entry] = read(entry)
    return found


def guardian_of(daemon):
    def find():
        listed = subprocess.run(["pgrep", "-P", str(daemon), "-x", "cowfs-guardian"], capture_output=True)
        return [int(pid) for pid in listed.stdout.split()]

    return eventually(find)[0]


def kill(pid, wait=True):
    handle = os.pidfd_open(pid)
    signal.pidfd_send_signal(handle, signal.SIGKILL)
    assert not wait or select.select([handle], [], [], 60)[0], "it outlived SIGKILL"
    os.close(handle)


def kill_for_good(daemon, path=None):
    """As when a whole cgroup is killed. No guardian is left to abort the connection, so this does."""
    guardian, handle = guardian_of(daemon), os.pidfd_open(daemon)
    os.kill(guardian, signal.SIGSTOP)
    kill(daemon, wait=False)
    # The kernel wakes a stopped process whose group is orphaned, and with no accelerator it then exits.
    with contextlib.suppress(ProcessLookupError):
        kill(guardian)
    if not select.select([handle], [], [], 1)[0] and path and (mount := find_mount(str(path))):
        abort_connection(mount.workspace, mount.device)
    assert select.select([handle], [], [], 60)[0], "the daemon outlived SIGKILL"
    os.close(handle)


class Workspace:
    """`path` goes through the mount, `under` goes beneath it, and `out` is scratch space outside."""

    def __init__(self, root, accelerated=True):
        self.root = root
        self.accelerated = accelerated
        self.path, self.out = root / "workspace", root / "out"
        for directory in (self.path, self.out, root / "home", root / "run"):
            directory.mkdir(exist_ok=True)
        self._under = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self.under = Path(f"/proc/{os.getpid()}/fd/{self._under}")
        self.client = Client(self.path, timeout=COMMAND_SECONDS)

    def __truediv__(self, name):
        return self.path / name

    def cowfs(self, *args, status=0, **options):
        """Runs the CLI on this workspace and requires `status`, unless that is None."""
        command = [COWFS, "-C", str(self.path), *map(str, args)]
        options = {
            "cwd": "/",
            "text": True,
            "errors": "surrogateescape",
            "timeout": COMMAND_SECONDS,
            **options,
        }
        done = subprocess.run(command, capture_output=True, **options)
        assert status is None or done.returncode == status, (done.returncode, done.stdout, done.stderr)
        return done

    def json(self, command, *args, status=0):
        return json.loads(self.cowfs(*command.split(), "--json", *args, status=status).stdout)

    def mount(self, *flags):
        self.cowfs("mount", *flags, *([] if self.accelerated else ["--no-accelerator"]))
        assert self.client.status()["accelerated"] == self.accelerated
        return self

    def unmount(self):
        self.cowfs("unmount")

    def sh(self, script, cwd=None):
        """Runs a shell script in the workspace, in no turn of its own, and returns what it printed."""
        done = subprocess.run(
            ["bash", "-ec", script],
            cwd=cwd or self.path,
            env={**os.environ, "OUT": str(self.out), "UNDER": str(self.under)},
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=COMMAND_SECONDS,
        )
        assert done.returncode == 0, (script, done.stdout, done.stderr)
        return done.stdout.strip()

    def turn(self, script, label=""):
        """Runs a shell script as one turn, and returns the turn's id."""
        with self.client.turn(label) as turn:
            self.sh(script)
        return turn["id"]

    def tree(self, **options):
        """The manifest, which must be the same through the mount and beneath it."""
        seen = manifest(self.path, **options)
        real = manifest(self.under, **options)
        assert seen == real, [
            (p, seen.get(p), real.get(p)) for p in seen | real if seen.get(p) != real.get(p)
        ]
        return seen

    def kill_daemon(self):
        """For good, with its guardian: the mount is left dead."""
        kill_for_good(self.client.status()["pid"], self.path)
        self.client.close()

    def crash_daemon(self):
        """The guardian starts another."""
        kill(self.client.status()["pid"])
        self.client.close()

    def close(self):
        if "COVERAGE_PROCESS_START" in os.environ:
            # A killed daemon writes no coverage data.
            subprocess.run(
                [COWFS, "unmount", "--force", self.path], capture_output=True, timeout=COMMAND_SECONDS
            )
        with contextlib.suppress(CowfsError):
            if self.client.status()["mounted"]:
                self.kill_daemon()
        self.client.close()
        for mount in mounts():
            if is_within(mount.workspace, str(self.root)):
                subprocess.run(["fusermount3", "-uz", mount.workspace], check=True)
        os.close(self._under)
