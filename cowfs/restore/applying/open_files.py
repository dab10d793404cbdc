"""Keeps the files that programs have open usable through a restore that removes them."""

import contextlib
from stat import S_IFREG

from cowfs.capture.recorder import Recorder
from cowfs.linux.open_files.holders import open_inodes
from cowfs.tree.nodes import PATH, READ


def pin_open_files(recorder: Recorder) -> None:
    """Keeps a descriptor of each file that is open through the mount.

    The daemon can reach a removed file only by a descriptor. When it has too few to keep one for every
    removed file, the files that programs have open must get them first.
    """
    tree = recorder.tree
    if not recorder.kernel.is_mounted or tree.can_pin_everything():
        return
    inodes = open_inodes(recorder.kernel.serves)
    with recorder.lock:
        for node in filter(None, map(tree.nodes.get, inodes)):
            if node.kind == S_IFREG:
                with contextlib.suppress(OSError):
                    tree.fd(node, PATH if tree.is_local(node) else READ)
                    tree.pin(node)
