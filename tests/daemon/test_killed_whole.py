"""The daemon and its guardian are killed together, as in a container, while a thread waits on the mount."""

import contextlib
import os
import select
import subprocess
from pathlib import Path

import pytest
from workspaces import COWFS, eventually, guardian_of, kill

from cowfs.linux.unmount import abort_connection
from cowfs.locate import find_mount

# On the daemon's PYTHONPATH. Once armed, it reads the next such request and never answers it.
STALL = """
import os, sys, time
if "cowfs.daemon" in sys.orig_argv:
    from cowfs.fs.cache.noop_filesystem import NoopFilesystem
    from cowfs.fs.passthrough import Passthrough
    from cowfs.fs.mount import MountedFilesystem

    out, mounts = os.environ["STALL_DIRECTORY"], []
    jobs = MountedFilesystem.jobs
    MountedFilesystem.jobs = lambda self: mounts.append(self) or jobs(self)

    def stall(owner, name, first=lambda *arguments: None):
        answer = getattr(owner, name)
        def stalling(*arguments, **options):
            if os.path.exists(f"{out}/{owner.__name__}.{name}"):
                first(*arguments)
                open(f"{out}/stalled", "w").close()
                time.sleep(600)
            return answer(*arguments, **options)
        setattr(owner, name, stalling)

    stall(Passthrough, "statfs")
    stall(NoopFilesystem, "make")
    # The caller holds the directory's lock, which the invalidation then waits for.
    stall(Passthrough, "remove", lambda *_: mounts[0]._invalidator.soon({1: {b"d"}}))
"""
WAITS = {
    "Passthrough.statfs": f"{COWFS} begin",
    "NoopFilesystem.make": f"{COWFS} undo",
    "Passthrough.remove": "rmdir d",
}


def _waits_in_the_mount(daemon):
    statuses = [(task / "status").read_text() for task in Path(f"/proc/{daemon}/task").iterdir()]
    return any("cowfs-in-mount" in text and "State:\tD" in text for text in statuses)


@pytest.mark.parametrize("request_name", WAITS)
def test_the_daemon_ends_with_nobody_aborting_its_connection(ws, monkeypatch, request_name):
    (ws.out / "sitecustomize.py").write_text(STALL)
    monkeypatch.setenv("PYTHONPATH", str(ws.out))
    monkeypatch.setenv("STALL_DIRECTORY", str(ws.out))
    ws.sh("mkdir d; echo a >f")
    ws.mount().turn("rm f")
    daemon = ws.client.status()["pid"]
    guardian, ended, mount = guardian_of(daemon), os.pidfd_open(daemon), find_mount(str(ws.path))
    (ws.out / request_name).touch()
    with subprocess.Popen(["sh", "-c", f"cd {ws.path}; exec {WAITS[request_name]}"], cwd="/") as caller:
        try:
            eventually((ws.out / "stalled").exists, 60)
            if request_name == "Passthrough.remove":
                eventually(lambda: _waits_in_the_mount(daemon), 60)
            subprocess.run(["kill", "-STOP", str(daemon), str(guardian)], check=True)
            kill(guardian)
            kill(daemon, wait=False)
            caller.kill()
            assert select.select([ended], [], [], 20)[0], "the daemon outlived SIGKILL"
        finally:
            with contextlib.suppress(OSError):
                abort_connection(mount.workspace, mount.device)
            os.close(ended)
