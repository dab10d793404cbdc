"""A small process that aborts the mount's connection if the daemon is killed.

A daemon thread may be waiting inside the kernel on its own mount, in an invalidation or a barrier. SIGKILL
cannot end that wait, so the FUSE descriptor would stay open, and every client would hang instead of failing.
"""

import os
import signal
import subprocess
import sys

from cowfs.locate import mounts


def start(workspace: str, device: int) -> subprocess.Popen[bytes]:
    """Call from the main thread: the death signal comes when the thread that forked is gone."""
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    script = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as g; g.watch(*sys.argv[2:])"
    command = [sys.executable, "-IS", "-c", script, package_parent, workspace, str(device), str(os.getpid())]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)


def watch(workspace: str, device: str, daemon: str) -> None:
    from cowfs.linux import libc
    from cowfs.linux.unmount import abort_connection

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGUSR1)
    if os.getppid() == int(daemon):
        signal.sigwait([signal.SIGUSR1])
    # If every thread got out, the connection is closed already, and the number may be another mount's by now.
    if _has_stuck_threads(daemon) and any(mount.device == int(device) for mount in mounts()):
        abort_connection(workspace, int(device))


def _has_stuck_threads(daemon: str) -> bool:
    signal.sigtimedwait([signal.SIGUSR2], 0.1)
    try:
        return len(os.listdir(f"/proc/{daemon}/task")) > 1
    except OSError:
        return False
