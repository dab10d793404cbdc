"""The detached daemon. `launch` writes its orders to standard input, and reads one line of answer."""

import contextlib
import json
import os
import sys

from cowfs import api
from cowfs.daemon.main import serve
from cowfs.errors import CowfsError
from cowfs.settings import Settings


def _on_ready(status: api.Status) -> None:
    with contextlib.suppress(BrokenPipeError):  # Whoever started us may have been interrupted.
        print(json.dumps({"status": status}), flush=True)
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 2, 1):
        os.dup2(nothing, standard)
    os.close(nothing)


def main() -> int:
    order = json.load(sys.stdin)
    settings = Settings(**{k: tuple(v) if isinstance(v, list) else v for k, v in order["settings"].items()})  # type: ignore[arg-type]
    try:
        return serve(order["workspace"], settings, _on_ready, transient=order["transient"], detached=True)
    except CowfsError as error:
        print(json.dumps({"error": error.as_json()}))
        return error.exit_code


sys.exit(main())
