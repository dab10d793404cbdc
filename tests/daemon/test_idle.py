"""An idle mount sets no timer, and still does what falls due."""

import subprocess
import time
from pathlib import Path

from workspaces import eventually, guardian_of, read_each


def wakings(*pids):
    return [read_each(f"/proc/{pid}/task", lambda task: (task / "schedstat").read_text()) for pid in pids]


def falls_asleep(*pids):
    """Watches for longer than any period of the background jobs. Load cannot cause a false failure."""
    before = wakings(*pids)
    time.sleep(2.5)
    return wakings(*pids) == before


def test_no_thread_wakes_even_with_a_turn_open_and_a_change_wakes_them(both):
    daemon = both.mount().client.status()["pid"]
    store = Path(both.client.status()["store"])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as agent:
        both.client.begin(pid=agent.pid)
        events = both.client.events()
        with open(both / "f", "wb", buffering=0) as file:
            file.write(b"a")
            eventually(lambda: falls_asleep(daemon, guardian_of(daemon)), 60)
            assert not list(store.glob("journal.*"))
            both.sh("echo b >g")
            eventually(lambda: not list(store.glob("journal.*")), 60)
        eventually(lambda: falls_asleep(daemon), 60)
    assert next(event for event in events if event["event"] == "end")["ref"] == "1"
