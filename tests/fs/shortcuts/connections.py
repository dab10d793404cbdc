"""The C loop with a socket in place of /dev/fuse, so that a test can send it any bytes."""

import os
import socket
import struct
import threading
from array import array
from unittest import mock

from cowfs.fs import _shortcuts, shortcuts
from cowfs.fs.accelerator import REQUEST_BYTES
from cowfs.fs.cache.invalidate import Invalidator
from cowfs.fs.cache.watcher import Watcher
from cowfs.fs.passthrough import Passthrough
from cowfs.fs.protocol import IN_HEADER, OUT_HEADER, Opcode
from cowfs.tree.nodes import ROOT_ID

CALLER = (os.geteuid(), os.getegid(), threading.get_native_id())


def request(opcode, node_id, body=b""):
    return struct.pack("=IIQQIII4x", IN_HEADER.size + len(body), opcode, 2, node_id, *CALLER) + body


class Connection:
    """`replacements` stand in for parts of the real daemon."""

    def __init__(self, recorder, **replacements):
        self.kernel, self._device = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.fs = Passthrough(recorder, Watcher(recorder, Invalidator()))
        self.buffer = bytearray(REQUEST_BYTES)
        with mock.patch.object(_shortcuts, "Shortcuts", dict):
            self.parts = shortcuts.for_connection(
                recorder, self.fs, self._device.fileno(), ROOT_ID, self.buffer, array("i", [-1])
            )
        self.loop = _shortcuts.Shortcuts(**self.parts | replacements)

    def send(self, message):
        """Returns the reply's errno and body, or None if C declines or sends no reply."""
        self.kernel.send(message)
        self.kernel.send(request(Opcode.DESTROY, 0))  # C declines this, and so returns.
        self.loop.next_declined(None)
        if IN_HEADER.unpack_from(self.buffer)[:3] != (Opcode.DESTROY, 2, 0):
            self.loop.next_declined(None)
        try:
            reply = self.kernel.recv(REQUEST_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        return -OUT_HEADER.unpack_from(reply)[1], reply[OUT_HEADER.size :]

    def close(self):
        self.kernel.close()
        self._device.close()
