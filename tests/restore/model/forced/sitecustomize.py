"""On a daemon's PYTHONPATH, forces its thresholds to the level that $THRESHOLDS names."""

import os
import sys

if "cowfs.daemon" in sys.orig_argv:
    from restore.model.thresholds import forced

    _for_good = forced(os.environ["THRESHOLDS"])
    try:
        _for_good.__enter__()
    except Exception as error:
        # Python would only print an exception from here, and the daemon would run with its defaults.
        sys.exit(f"cannot force the thresholds: {error}")
