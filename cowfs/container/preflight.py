"""What a container must be given before cowfs can mount in it, named as the flags that give it."""

import contextlib
import errno
import os
from pathlib import Path

from cowfs.container import kernel
from cowfs.errors import CowfsError

# Docker and Podman grant all but the first by default.
_CAPABILITIES = {
    "SYS_ADMIN": 21,
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
}
_APPARMOR_FLAG = "--security-opt apparmor=unconfined"
_PROFILES_THAT_DENY_MOUNT = ("docker-default", "containers-default", "cri-containerd", "crio-default")


def require_ability_to_mount() -> None:
    if os.geteuid() != 0:
        raise CowfsError(
            "mount_failed",
            f"the entrypoint runs as user {os.geteuid()}, but only root can mount and then switch users",
            f"start the container with: --user 0 -e COWFS_USER={os.geteuid()}:{os.getegid()}",
        )
    lacking = _device() | _capabilities()
    if "--cap-add SYS_ADMIN" not in lacking:
        lacking |= _security_policy()
    elif (profile := _security_label()).startswith(_PROFILES_THAT_DENY_MOUNT):
        lacking[_APPARMOR_FLAG] = f"the AppArmor profile {profile} denies mounts"
    if lacking:
        raise CowfsError(
            "mount_failed",
            f"cannot mount in this container: {'; '.join(dict.fromkeys(lacking.values()))}",
            f"add to `docker run` or `podman run`: {' '.join(lacking)}",
        )


def _device() -> dict[str, str]:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        return {"--device /dev/fuse": f"/dev/fuse cannot be opened ({error.strerror})"}
    return {}


def _capabilities() -> dict[str, str]:
    held = kernel.capabilities("CapEff")
    missing = [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]
    cause = f"it lacks {', '.join('CAP_' + name for name in missing)}"
    return {f"--cap-add {name}": cause for name in missing}


def _security_label() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/self/attr/current").read_text().strip("\0\n")
    return ""


def _security_policy() -> dict[str, str]:
    """Tries a mount in a child. Security modules refuse with EACCES, seccomp filters with another error."""
    if (child := os.fork()) == 0:
        try:
            kernel.enter_private_mount_namespace()
        except OSError as error:
            os._exit(error.errno or errno.EPERM)
        os._exit(0)
    refusal = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if refusal == 0:
        return {}
    if refusal != errno.EACCES:
        return {"--security-opt seccomp=unconfined": "mount or unshare is refused, as by a seccomp filter"}
    if ":system_r:" in _security_label():
        return {"--security-opt label=disable": "SELinux denies mounts"}
    return {_APPARMOR_FLAG: "mounts are denied, as by an AppArmor profile"}
