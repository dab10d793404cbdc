"""The root process that the system unit runs. It stays while the workspace is enabled, mounted or not.

It only accepts connections from the workspace's user, and starts handler.py for each, so an upgrade need not
replace it. Its argument is root's folder for the workspace. The parent exits once the workspace is mounted.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import threading
from typing import NoReturn

from cowfs.daemon.system import locations
from cowfs.daemon.system.locations import SystemWorkspace
from cowfs.linux.served_user import User

_MOST_CONNECTIONS = 64


def _listen(system: SystemWorkspace) -> socket.socket:
    locations.SOCKETS.mkdir(0o755, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(system.broker_socket)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), 0o600)
    listener.bind(system.broker_socket)
    os.chown(system.broker_socket, system.uid, -1)
    listener.listen(_MOST_CONNECTIONS)
    return listener


def _serve(system: SystemWorkspace, listener: socket.socket) -> NoReturn:
    places_left = threading.Semaphore(_MOST_CONNECTIONS)

    def answer(connection: socket.socket) -> None:
        try:
            with connection:
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("iII", credentials)[1] not in (0, system.uid):
                    return
                process = subprocess.Popen(
                    system.command("cowfs.daemon.system.handler", str(system.folder)),
                    stdin=connection.fileno(),
                    env=system.environment(),
                    extra_groups=User.with_uid(system.uid).groups,
                )
            process.wait()
        finally:
            places_left.release()

    while True:
        places_left.acquire()
        threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()


def main(folder: str) -> None:
    os.chdir("/")
    os.umask(0o022)
    system = locations.load(folder)
    with _listen(system) as listener:
        if os.fork() == 0:
            _serve(system, listener)
    # The mount command runs as the user, because root does not read the user's settings. If it fails, as
    # on a home that is still encrypted, the broker stays, and the user can mount later.
    as_the_user = User.with_uid(system.uid).popen_options(system.users_variables)
    subprocess.run(system.command("cowfs", "mount", system.workspace), check=False, **as_the_user)


if __name__ == "__main__":
    main(sys.argv[1])
