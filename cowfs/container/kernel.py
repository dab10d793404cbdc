"""The system calls that confinement needs and that Python 3.11 lacks."""

import ctypes

from cowfs.linux import libc, namespaces

_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def enter_private_mount_namespace() -> None:
    namespaces.unshare(namespaces.CLONE_NEWNS)
    namespaces.mount("none", "/", namespaces.MS_REC | namespaces.MS_PRIVATE)


def capabilities(which: str) -> int:
    """This process's set of that name in /proc, such as CapEff, as a mask."""
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 16) for line in status if line.startswith(which.encode()))


def clear_capabilities() -> None:
    """Empties the effective, permitted and inheritable sets, and with them the ambient one."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    libc.checked(_libc.capset(header, (ctypes.c_uint32 * 6)()), "capset")
