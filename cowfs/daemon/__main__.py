"""The detached daemon. `launch` writes its orders to standard input, and reads one line of answer."""

import json
import os
import sys

from cowfs import api
from cowfs.daemon.main import serve
from cowfs.errors import CowfsError
from cowfs.settings import Settings


def _on_ready(status: api.Status) -> None:
    print(json.dumps({"status": status}), flush=True)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    log = os.open(f"{status['store']}/daemon.log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.close(nothing)


def main() -> int:
    order = json.load(sys.stdin)
    settings = Settings(**{k: tuple(v) if isinstance(v, list) else v for k, v in order["settings"].items()})  # type: ignore[arg-type]
    try:
        return serve(order["workspace"], settings, order["transient"], _on_ready)
    except CowfsError as error:
        print(json.dumps({"error": error.as_json()}))
        return error.exit_code


sys.exit(main())
