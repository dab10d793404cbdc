"""`python -m cowfs.cli.report_to_descriptor FD ARGS...` is `cowfs ARGS...`, printing to that descriptor.

`Client.run` uses it to read the report of `cowfs run`, while the command keeps the standard streams.
"""

import os
import sys

from cowfs.cli import main

if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    sys.stdout = sys.stderr = os.fdopen(descriptor, "w")
    sys.exit(main(sys.argv[2:]))
