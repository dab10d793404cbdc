"""On a daemon's PYTHONPATH, kills it just before or after a change that the file $TRIPWIRE names."""

import os
import signal
import sys


def _trip(wire):
    try:
        with open(os.environ["TRIPWIRE"]) as file:
            armed, _, lasts = file.read().partition("!")
    except FileNotFoundError:
        return
    if armed == wire:
        if not lasts:
            os.unlink(os.environ["TRIPWIRE"])
        if wire == "before stream":
            os.statvfs(sys.orig_argv[4])  # So that the waiting request is not the last that was read.
        os.kill(os.getpid(), signal.SIGKILL)


def _wire(owner, name):
    change = getattr(owner, name)

    def wired(*arguments, **options):
        _trip(f"before {name}")
        result = change(*arguments, **options)
        _trip(f"after {name}")
        return result

    setattr(owner, name, wired)


if "cowfs.daemon" in sys.orig_argv:
    from cowfs.capture.editor import Editor
    from cowfs.store.chunks import Chunks
    from cowfs.tree.nodes import Tree

    for method in ("make", "link", "remove", "rename", "write", "set_xattr"):
        _wire(Editor, method)
    _wire(Chunks, "stream")
    _wire(Tree, "attach")
    _wire(os, "chown")
