"""A mount namespace with its own /var/lib, /run and fuse.conf, and a user who runs `sudo cowfs`."""

import contextlib
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support.rigs import ALICE, BOB, Namespace, as_user, like_a_desktop, shell
from workspaces import COWFS, kill, manifest

CALL = """
import json, socket, sys
connection = socket.socket(socket.AF_UNIX); connection.connect(sys.argv[1])
connection.sendall(sys.argv[2].encode() + b"\\n")
print(connection.makefile().readline())
"""


class Desktop(Namespace):
    """Alice owns the workspace and her home. `secret` is a directory of root's."""

    def __init__(self, ws):
        setup = f"""{like_a_desktop(ws.out)}
            cd {ws.out}/rig
            sed 's|^alice:.*|alice:x:{ALICE}:{ALICE}::{ws.root}/home:/bin/sh|' passwd >new; cat new >passwd
            install -m 4750 -g {ALICE} /usr/bin/setpriv sudo
            touch fuse.conf; mount --bind fuse.conf /etc/fuse.conf
            mount -t tmpfs -o mode=755 rig /var/lib; mount -t tmpfs -o mode=755 rig /run"""
        self.home, self.secret = ws.root / "home", ws.root / "secret"
        self.secret.mkdir(0o700)
        subprocess.run(["chown", f"{ALICE}:{ALICE}", ws.path, self.home], check=True)
        clean = ["env", "-i", f"PATH={Path(COWFS).parent}:/usr/sbin:/usr/bin", "LANG=C.UTF-8"]
        super().__init__(ws, setup, prefix=[*as_user(ALICE), *clean, f"HOME={self.home}"])
        self._root = [*self.enter, *clean, f"HOME={self.secret}"]
        self._bob = [*self.enter, *as_user(BOB), *clean, "HOME=/"]

    def as_root(self, script, **options):
        return shell(self._root, script, **{"cwd": self.workspace.path, **options})

    def as_bob(self, script, **options):
        return shell(self._bob, script, **{"cwd": self.workspace.path, **options})

    def sudo(self, command, **options):
        """Runs from Alice's shell, whose current directory is the workspace.

        Root itself may not be able to enter.
        """
        root = f"{self.workspace.out}/rig/sudo --reuid=0 --regid=0 --clear-groups"
        return self.sh(f"{root} env HOME={self.secret} SUDO_UID={ALICE} cowfs {command}; true", **options)

    def call(self, socket, method, params):
        """As Alice, with no client in between."""
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return json.loads(self.sh(shlex.join(["python", "-c", CALL, socket, request]), cwd="/"))

    def real_files(self):
        return manifest(self.workspace.under)

    def __exit__(self, *_):
        ours = os.readlink(f"/proc/{self._holder.pid}/ns/mnt")
        for _ in range(3):  # A guardian may start another daemon meanwhile.
            for pid in set(map(int, filter(str.isdigit, os.listdir("/proc")))) - {self._holder.pid}:
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{pid}/ns/mnt") == ours:
                        kill(pid, wait=False)
        self._holder.communicate(timeout=10)


@pytest.fixture
def desktop(ws):
    with Desktop(ws) as inside:
        yield inside
        logs = inside.as_root("cat /var/lib/cowfs-system/*/state/stores/*/daemon.log", cwd="/", status=None)
        assert "Traceback" not in logs, logs
