"""name_to_handle_at(2). A handle has the inode's generation, which differs when its number is reused."""

import ctypes
import errno
import struct

_AT_HANDLE_FID = 0x200
_AT_EMPTY_PATH = 0x1000
_MAX_HANDLE_BYTES = 128
_HEAD = struct.Struct("=Ii")  # of struct file_handle: length, type

_name_to_handle_at = ctypes.CDLL(None, use_errno=True).name_to_handle_at


def file_handle(fd: int, name: bytes = b"") -> bytes:
    """Of `fd`, or of `name` below it. Empty if the filesystem gives none."""
    answer = ctypes.create_string_buffer(_HEAD.size + _MAX_HANDLE_BYTES)
    mount_id = ctypes.byref(ctypes.c_int())
    # overlayfs gives a handle only with AT_HANDLE_FID, which kernels before 6.5 refuse.
    for flag in (_AT_HANDLE_FID, 0):
        _HEAD.pack_into(answer, 0, _MAX_HANDLE_BYTES, 0)
        if _name_to_handle_at(fd, name, answer, mount_id, _AT_EMPTY_PATH | flag) == 0:
            return answer.raw[_HEAD.size :][: _HEAD.unpack_from(answer)[0]]
        if ctypes.get_errno() != errno.EINVAL:
            break
    return b""
