"""On a daemon's PYTHONPATH, changes how its C loop runs.

$SHORTCUTS_BUILD names another build of the extension. With $SHORTCUTS_OFF, C leaves every request to the
handlers. The file $SHORTCUTS_DECLINED gets a line for each change of a name that reaches a handler.
"""

import importlib.util
import os
import sys


def _load(path):
    specification = importlib.util.spec_from_file_location("cowfs.fs._shortcuts", path)
    sys.modules[specification.name] = importlib.util.module_from_spec(specification)


def _switch_off():
    module = importlib.import_module("cowfs.fs._shortcuts")
    real = module.Shortcuts
    module.Shortcuts = lambda **parts: real(**parts | {"nodes": {}})  # It declines for an unknown node.


def _log_calls(owner, name):
    method = getattr(owner, name)

    def logged(*arguments, **options):
        with open(os.environ["SHORTCUTS_DECLINED"], "a") as log:
            print(name, file=log)
        return method(*arguments, **options)

    setattr(owner, name, logged)


if "cowfs.daemon" in sys.orig_argv:
    from cowfs.capture import gate
    from cowfs.fs.passthrough import Passthrough

    gate.LIFETIME_NS *= 1000  # On a slow machine, leases would expire and hide a missing revocation.
    if "SHORTCUTS_BUILD" in os.environ:
        _load(os.environ["SHORTCUTS_BUILD"])
    if "SHORTCUTS_OFF" in os.environ:
        _switch_off()
    for each in ("make", "remove", "rename"):
        _log_calls(Passthrough, each)
