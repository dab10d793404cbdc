"""Other users, and namespaces with limits of their own. Setting these up takes root."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from workspaces import COWFS, eventually, kill_for_good, read_each

import cowfs
from cowfs.linux.processes import start_time

ALICE, BOB, STAFF = 61001, 61002, 61003
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def as_user(uid, *groups):
    membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", membership]


def shell(prefix, script, cwd="/", status=0):
    """Returns all that the script printed. `status` may be None for any."""
    command = [*prefix, "bash", "-ec", f"cd {shlex.quote(str(cwd))}; {script}"]
    done = subprocess.run(command, cwd="/", capture_output=True, text=True, timeout=100)
    assert status in (None, done.returncode), (script, done.returncode, done.stdout, done.stderr)
    return (done.stdout + done.stderr).strip()


class Namespace:
    """A private mount namespace, and a workspace's commands as run inside it."""

    def __init__(self, workspace, setup, own_users=False, prefix=()):
        self.workspace = workspace
        users = ["--user", "--map-root-user"] if own_users else []
        command = ["unshare", *users, "--mount", "bash", "-ec", f"{setup}\necho ready; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
        assert self._holder.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--mount", *users[:1]]
        self.prefix = [*self.enter, *prefix]
        self.path = Path(f"/proc/{self._holder.pid}/root{workspace.path}")
        self.daemon = None

    def sh(self, script, **options):
        return shell(self.prefix, script, **{"cwd": self.workspace.path, **options})

    def json(self, command):
        answer = json.loads(
            self.sh(f"{COWFS} -C {self.workspace.path} {command} --json", cwd="/", status=None)
        )
        assert not {"error", "conflicts", "failures"} & {key for key in answer if answer[key]}, str(answer)
        return answer

    def mount(self, flags=""):
        self.json(f"mount {flags} {'' if self.workspace.accelerated else '--no-accelerator'}")
        status = self.json("status")
        assert status["accelerated"] == self.workspace.accelerated
        self.daemon = status["pid"]

    def __enter__(self):
        return self

    def kill_daemon(self):
        if self.daemon and start_time(self.daemon):
            kill_for_good(self.daemon)
        self.daemon = None

    def __exit__(self, *_):
        self.kill_daemon()
        self._holder.communicate(timeout=10)


def like_a_desktop(scratch):
    """Setup for a `Namespace` in which any user may open /dev/fuse, and run this installation of cowfs."""
    lines = [
        f"mkdir {scratch}/rig; mount -t tmpfs -o mode=755 rig {scratch}/rig; cd {scratch}/rig",
        "mknod -m 666 fuse c 10 229; mount --bind fuse /dev/fuse",
        "cp /etc/passwd passwd; mount --bind passwd /etc/passwd",
        f"echo alice:x:{ALICE}:{ALICE}::/:/bin/sh >>passwd",  # fusermount3 asks for the name
    ]
    covered, binds = {}, []
    needed = {
        Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(cowfs.__file__).parent.parent)
    }
    for number, path in enumerate(sorted(needed)):
        if private := [above for above in path.parents if not above.stat().st_mode & 0o001]:
            lines.append(f"mkdir {number}; mount --bind {shlex.quote(str(path))} {number}")
            covered[private[-1]] = f"mount -t tmpfs -o mode=755 rig {shlex.quote(str(private[-1]))}"
            binds.append(f"mount --mkdir --bind {number} {shlex.quote(str(path))}")
    return "\n".join([*lines, *covered.values(), *binds])


@contextlib.contextmanager
def frozen(pid):
    """Stops a daemon, so that it hears of all that happens meanwhile at once."""

    def is_stopped(task):
        return "\nState:\tT" in (task / "status").read_text()

    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: all(read_each(f"/proc/{pid}/task", is_stopped).values()))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def seconds_until(condition):
    start = time.monotonic()
    eventually(condition)
    return time.monotonic() - start
