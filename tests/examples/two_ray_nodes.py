"""Runs a command beside two Ray nodes on loopback: python two_ray_nodes.py SIGNALS COMMAND...

It must run in a network namespace of its own. If the directory SIGNALS exists, one node is killed as soon as
two attempts have each made a file there, and then SIGNALS/killed is made.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
# The second variable makes Ray use the loopback address, rather than look for a route to the internet.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

from ray._private.node import Node  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

# Ray starts this process even with no dashboard, and it asks the clouds' metadata addresses where it runs
# even with usage reporting off.
Node.start_api_server = lambda *args, **options: None

signals, *command = Path(sys.argv[1]), *sys.argv[2:]
cluster = Cluster()
health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
cluster.add_node(
    node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True, _system_config=health_checks
)
second = cluster.add_node(node_ip_address="127.0.0.1")
driver = subprocess.Popen(command, env={**os.environ, "RAY_ADDRESS": cluster.address})
if signals.exists():
    while len(os.listdir(signals)) < 2 and driver.poll() is None:
        time.sleep(0.05)
    cluster.remove_node(second, allow_graceful=False)
    (signals / "killed").touch()
status = driver.wait()
cluster.shutdown()
sys.exit(status)
