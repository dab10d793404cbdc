"""The process that serves a past state to one command. It stays outside that command's namespaces.

The state's description comes on standard input, and the mounted FUSE device over the socket whose
descriptor is the argument. Each gap that the command meets is printed as a line of JSON.
"""

import json
import resource
import signal
import socket
import sys
from itertools import islice

from cowfs.client import Client
from cowfs.fs.past_server import PastServer, serve
from cowfs.linux import libc
from cowfs.past.state import PastState


def main() -> None:
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    job = json.load(sys.stdin)
    state = PastState(Client(job["directory"], store=job["store"]), job["state"])
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        message, devices, _, _ = socket.recv_fds(channel, 1, 1)
    told = 0

    def tell_gaps() -> None:
        nonlocal told
        for gap in islice(reversed(state.gaps), len(state.gaps) - told):
            print(json.dumps(gap), flush=True)
        told = len(state.gaps)

    if devices:
        serve(PastServer(state, is_all_mine=message == b"u", on_gap=tell_gaps), devices[0])


if __name__ == "__main__":
    main()
