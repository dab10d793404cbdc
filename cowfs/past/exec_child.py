"""The child process of `cowfs exec`. It mounts the past state over each root in a private mount namespace,
and then executes the command.

Its arguments are a job in JSON, and the command. If it cannot start, it writes the error to the job's
`errors` pipe.
"""

import json
import os
import shlex
import signal
import socket
import sys
from contextlib import suppress
from stat import S_IMODE
from typing import Any

from cowfs.errors import CowfsError
from cowfs.linux import exec, libc, namespaces

INSTEAD = "`cowfs checkout REF DIR` writes the state into a directory, and needs no mount"
NO_SUCH_DIRECTORY = "no_such_directory"


def _mount_the_state(channel: socket.socket, is_a_user: bool) -> None:
    # The kernel accepts only a /dev/fuse descriptor that was opened in the mount's user namespace.
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={os.geteuid()},group_id={os.getegid()},allow_other"
    os.mkdir("state")
    namespaces.mount("cowfs-state", "state", namespaces.MS_RDONLY | namespaces.MS_NODEV, "fuse", options)
    socket.send_fds(channel, [b"u" if is_a_user else b"r"], [device])
    os.close(device)


def _mount_overlay(number: int, path: str, is_a_user: bool) -> None:
    """Mounts an overlay of the state on `path`.

    Writes go to the scratch directory, or to a tmpfs if that filesystem cannot be an overlay's upper layer.
    """
    layers = f"lowerdir=state/{number},upperdir={number}/upper,workdir={number}/work"
    # Only root may use redirect_dir. For other users, renaming a directory fails with EXDEV.
    layers += ",userxattr" if is_a_user else ",redirect_dir=on"
    os.mkdir(str(number))
    try:
        _make_layers(number)
        # With `volatile`, unmounting does not wait for the whole disk to be synced.
        namespaces.mount("cowfs-past", path, 0, "overlay", layers + ",volatile")
    except OSError:
        namespaces.mount("tmpfs", str(number), 0, "tmpfs", "mode=700")
        _make_layers(number)
        namespaces.mount("cowfs-past", path, 0, "overlay", layers)


def _make_layers(number: int) -> None:
    upper, was = f"{number}/upper", os.stat(f"state/{number}")
    os.mkdir(f"{number}/work")
    os.mkdir(upper)
    # An overlay's top directory has the attributes of the upper one.
    os.chown(upper, was.st_uid, was.st_gid)
    os.chmod(upper, S_IMODE(was.st_mode))
    os.utime(upper, ns=(was.st_atime_ns, was.st_mtime_ns))


def _enter(job: dict[str, Any]) -> None:
    try:
        is_a_user = namespaces.enter()
    except CowfsError as error:
        raise CowfsError(error.code, error.message, f"{error.hint}; {INSTEAD}") from None
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        os.chdir(job["scratch"])
        with socket.socket(fileno=job["channel"]) as channel:
            _mount_the_state(channel, is_a_user)
        for number, path in sorted(enumerate(job["roots"]), key=lambda root: str(root[1])):
            _mount_overlay(number, path, is_a_user)
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        message = f"cannot mount the past: {subject}{error.strerror}"
        needs = "it takes /dev/fuse and overlayfs, and without root Linux 5.11"
        raise CowfsError("mount_failed", message, f"{needs}; {INSTEAD}") from None
    try:
        os.chdir(job["directory"])
    except OSError as error:
        message = f"cannot enter {job['directory']} in that state: {error.strerror}"
        raise CowfsError(NO_SUCH_DIRECTORY, message, "run it from a directory that existed then") from None


def main() -> None:
    job, command = json.loads(sys.argv[1]), sys.argv[2:]
    os.set_inheritable(job["errors"], False)
    status = 125
    try:
        _enter(job)
        exec.become(command, job["directory"], {})
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        hint = f"for a shell command line: `-- sh -c {shlex.quote(command[0])}`" * (" " in command[0])
        failure = CowfsError("cannot_run", f"cannot run {command[0]}: {error.strerror}", hint)
    except CowfsError as error:
        failure = error
    with suppress(OSError):
        os.write(job["errors"], json.dumps(failure.as_json()).encode())
    os._exit(status)


if __name__ == "__main__":
    main()
