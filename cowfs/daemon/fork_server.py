"""The process that serves the bases of a store's forks, and keeps each fork mounted while it is in use.

The first command in a fork starts it, and it exits once it has been idle. It is not the daemon, so commands
in forks run on while the workspace is unmounted or the daemon is replaced. Its arguments are the directory of
the forks, a socket's descriptor, and that socket's file name or `temporary`. A temporary server has one
connection and one fork with no record, as `exec` needs.
"""

import os
import sys

if __name__ == "__main__" and sys.argv[3] != "temporary" and os.fork():
    os._exit(0)  # The caller waits for this exit, and so never has a zombie to reap.

import resource
import selectors
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from cowfs.daemon.fork_bases import Bases, OpenBase
from cowfs.errors import CowfsError
from cowfs.forks import channel, layers, mounter, namespace
from cowfs.forks.records import Base, Fork, Forks
from cowfs.protocol.past_results import OpenState

_IDLE_SECONDS = 120  # how long a base stays cached for the next command
_MOST_IDLE_BASES = 8
_CHECK_SECONDS = 0.5


@dataclass
class _Mounted:
    fork: Fork
    claim: int
    base: OpenBase
    state: OpenState
    commands: int = 0


class ForkServer:
    def __init__(self, directory: str, is_temporary: bool) -> None:
        self._forks, self._is_temporary = Forks(os.path.dirname(directory)), is_temporary
        self._mounted: dict[str, _Mounted] = {}  # by the fork's newest layer
        self._connections: dict[socket.socket, _Mounted] = {}
        self._selector = selectors.DefaultSelector()
        self._forks.make_directories()
        self._mounter, other = socket.socketpair()
        if os.fork() == 0:
            try:
                self._mounter.close()
                os.close(int(sys.argv[2]))
                mounter.main(other, directory)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        other.close()
        ready, _ = channel.receive(self._mounter)
        self._bases = Bases(self._mounter, ready["is_a_user"])

    def serve_one(self, connection: socket.socket) -> None:
        while self._answer(connection):
            pass

    def serve(self, listener: socket.socket, path: str) -> None:
        """Serves until it is idle, or until its socket has been deleted and no fork is in use."""
        self._selector.register(listener, selectors.EVENT_READ)
        checked_at = time.monotonic()
        while True:
            for key, _ in self._selector.select(_CHECK_SECONDS):
                if key.fileobj is listener:
                    self._selector.register(listener.accept()[0], selectors.EVENT_READ)
                elif isinstance(key.fileobj, socket.socket) and not self._answer(key.fileobj):
                    self._selector.unregister(key.fileobj)
                    key.fileobj.close()
            if time.monotonic() >= checked_at + _CHECK_SECONDS:
                checked_at = time.monotonic()
                self._bases.check_for_changes()
                self._unmount_unused()
                self._close_idle_bases()
                is_idle = not self._mounted and len(self._selector.get_map()) == 1
                if is_idle and not (self._bases.open and os.path.exists(path)):
                    with suppress(OSError):
                        os.unlink(path)
                    return

    def _answer(self, connection: socket.socket) -> bool:
        """A connection's first message asks for a fork, and its second or its end gives the fork back.

        Returns whether the connection is still needed.
        """
        request = None
        with suppress(ConnectionError):
            request, _ = channel.receive(connection)
        if connection in self._connections:
            gaps = self._detach(self._connections.pop(connection))
            _reply(connection, {"gaps": gaps}, [])
        elif request:
            fds: list[int] = []
            try:
                self._connections[connection] = self._attach(request, fds)
                _reply(connection, {}, fds)
                return True
            except (CowfsError, OSError) as error:
                if isinstance(error, ConnectionError):
                    raise  # The mounter has died, so the next command must start a new server.
                self._unmount_unused()
                known = error if isinstance(error, CowfsError) else CowfsError("unavailable", str(error))
                _reply(connection, {"error": known.as_json()}, [])
            finally:
                for fd in fds:
                    os.close(fd)
        return False

    def _attach(self, request: dict[str, Any], fds: list[int]) -> _Mounted:
        """Mounts the fork unless it is mounted, and adds a copy of each root's mount to `fds`."""
        state: OpenState = request["state"]
        names = [root["name"] for root in state["roots"]]
        with self._forks.locked():
            fork = self._record(request["fork"], state)
            # A further root may have been added to the workspace since the fork was made.
            if added := [name for name in names if name not in fork.roots]:
                self._forks.put(fork := replace(fork, roots=[*fork.roots, *added]))
            if (mounted := self._mounted.get(fork.layers[0])) is None:
                if (claim := self._claim(fork)) is None:
                    message = f"the fork {fork.name} is in use by another user, or in another container"
                    raise CowfsError("busy", message, "run the command there, or wait")
                try:
                    base = self._bases.get(request["store"], state)
                except CowfsError:
                    os.close(claim)
                    raise
                mounted = self._mounted[fork.layers[0]] = _Mounted(fork, claim, base, state)
                layers.forget_size(self._forks, fork.layers[0])
        served = [root["name"] for root in mounted.base.state.description["roots"]]
        if not set(names) <= set(served):
            message = f"the workspace has gained a further root while the fork {fork.name} was in use"
            raise CowfsError("busy", message, "run the command once the fork's other commands have ended")
        for name in names:
            job = {"layers": fork.layers, "root": fork.roots.index(name), "xattrs": fork.xattrs}
            job |= {"base": f"{mounted.base.number}/{served.index(name)}"}
            channel.send(self._mounter, {**job, "is_temporary": self._is_temporary})
            fds += channel.receive(self._mounter)[1]
        mounted.commands += 1
        return mounted

    def _record(self, name: str | None, state: OpenState) -> Fork:
        base = Base(state["view"]["point"], state["view"]["when"], state["title"])
        if name is None:
            xattrs = layers.xattr_namespace(self._forks.layers)
            return Fork(
                "temporary",
                0,
                base,
                [root["name"] for root in state["roots"]],
                [layers.new(self._forks)],
                xattrs,
            )
        fork = self._forks.get(name)
        if fork.base != base:
            raise CowfsError("busy", f"the fork {name} has just been replaced", "run the command again")
        return fork

    def _claim(self, fork: Fork) -> int | None:
        # `Forks.is_in_use` takes the same lock for a moment.
        for _ in range(20):
            if (claim := self._forks.claim(fork)) is not None:
                return claim
            time.sleep(0.01)
        return None

    def _detach(self, mounted: _Mounted) -> list[layers.Gap]:
        mounted.commands -= 1
        gaps = mounted.base.gaps(mounted.state)
        if not self._is_temporary:
            layers.add_gaps(self._forks, mounted.fork, gaps)
            self._unmount_unused()
        return gaps

    def _unmount_unused(self) -> None:
        """A fork stays mounted for the processes that its commands have left running."""
        candidates = [layer for layer, mounted in self._mounted.items() if not mounted.commands]
        running = namespace.processes_by_layer() if candidates else {}
        for layer in set(candidates) - running.keys():
            mounted = self._mounted.pop(layer)
            channel.send(self._mounter, {"unmount": layer})
            with suppress(CowfsError):
                channel.receive(self._mounter)
            layers.add_gaps(self._forks, mounted.fork, mounted.base.gaps(mounted.state))
            layers.forget_size(self._forks, layer)
            mounted.base.used_at = time.monotonic()
            os.close(mounted.claim)

    def _close_idle_bases(self) -> None:
        in_use = [mounted.base for mounted in self._mounted.values()]
        idle = sorted(
            (base for base in self._bases.open if base not in in_use), key=lambda base: -base.used_at
        )
        for rank, base in enumerate(idle):
            if rank >= _MOST_IDLE_BASES or time.monotonic() > base.used_at + _IDLE_SECONDS:
                self._bases.close(base)


def _reply(connection: socket.socket, message: dict[str, object], fds: list[int]) -> None:
    with suppress(ConnectionError):
        channel.send(connection, message, fds)


def main() -> None:
    directory, sock, name = sys.argv[1], socket.socket(fileno=int(sys.argv[2])), sys.argv[3]
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        server = ForkServer(directory, name == "temporary")
    except CowfsError as error:
        with sock if name == "temporary" else sock.accept()[0] as connection:
            channel.receive(connection)
            _reply(connection, {"error": error.as_json()}, [])
        return
    if name == "temporary":
        server.serve_one(sock)
    else:
        server.serve(sock, f"{directory}/{name}")


if __name__ == "__main__":
    main()
