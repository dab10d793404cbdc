"""The daemon's life: mount, serve, look after the store, and close everything in order."""

import contextlib
import errno
import gc
import logging
import os
import resource
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import trio

from cowfs import api
from cowfs.daemon import guardian, launch, opening
from cowfs.daemon.logbook import Logbook
from cowfs.daemon.server import Server, listen
from cowfs.dialogue.methods import METHODS as AGENT_METHODS
from cowfs.errors import CowfsError
from cowfs.fs.mount import Mount
from cowfs.linux import libc
from cowfs.locate import is_within
from cowfs.service import chores, collecting, marking, params
from cowfs.service.dispatch import Method, Service
from cowfs.service.status import status as describe_status
from cowfs.service.workspace import Peer, Workspace
from cowfs.settings import Settings
from cowfs.store import location

_SYNC_SECONDS = 0.4
_TIDY_SECONDS = 0.2
_REAP_SECONDS = 1.0
_TRANSIENT_GRACE_SECONDS = 5
_GIL_SWITCH_SECONDS = 0.0005

log = logging.getLogger("cowfs")


def _socket_path(workspace: str, store: str, settings: Settings) -> str:
    if settings.socket:
        directory, name = os.path.split(settings.socket)
        path = os.path.join(os.path.realpath(directory), name)
        if is_within(path, workspace):
            raise CowfsError(
                "bad_setting",
                f"the socket {path} is inside the workspace",
                "set `socket` to a path outside it",
            )
        return path
    name = f"{location.short_hash(store)}.sock"
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    for directory in ([f"{runtime}/cowfs"] if runtime else []) + [store, f"/tmp/cowfs-{os.geteuid()}"]:
        directory = os.path.realpath(directory)
        if len(os.fsencode(f"{directory}/{name}")) < 108 and not is_within(directory, workspace):
            with contextlib.suppress(OSError):
                os.makedirs(directory, 0o700, exist_ok=True)
                info = os.lstat(directory)
                if info.st_uid == os.geteuid() and not stat.S_IMODE(info.st_mode) & 0o022:
                    return f"{directory}/{name}"
    raise CowfsError(
        "mount_failed",
        "there is no private directory for the control socket",
        "set COWFS_SOCKET to a path outside the workspace",
    )


def _open(path: str, settings: Settings) -> tuple[Workspace, list[str]]:
    root_fd = opening.open_directory(path)
    launch.refuse_if_mounted(path)
    identity = location.identity_of(root_fd)
    known = location.store_by_identity(path, identity)
    earlier = None if known or settings.store else location.store_by_path(path)
    directory = (
        settings.store
        or known
        or (earlier if settings.adopt else None)
        or location.new_store_path(path, identity)
    )
    workspace = opening.open_workspace(
        path, root_fd, os.path.realpath(directory), settings, lambda: launch.refuse_if_mounted(path)
    )
    if earlier and not settings.adopt:
        return workspace, [
            f"{path} is a new directory, so it has a new history. That of the one before is in {earlier}; "
            f"if this is a copy of it, mount with `--store {earlier} --adopt`"
        ]
    return workspace, []


def _prepare_process(workspace: Workspace) -> None:
    os.chdir("/")
    os.umask(0)  # Modes arrive with the caller's umask already applied.
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    if workspace.settings.guest_uid is not None:
        libc.prctl(libc.PR_SET_DUMPABLE, 0)
    # Nodes and records form few cycles, and each full collection walks every one of them.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


def _exit(status: int) -> NoReturn:
    """An ordinary exit would join the threads that wait on the device."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _repeat(chore: Callable[[], None], pause: float, guard: "threading.Lock | None" = None) -> None:
    def loop() -> None:
        while True:
            try:
                with guard or contextlib.nullcontext():
                    chore()
            except (OSError, CowfsError) as error:
                log.warning("%s: %s", threading.current_thread().name, error)
                time.sleep(2)
            except Exception:
                log.exception("%s failed", threading.current_thread().name)
                time.sleep(2)
            time.sleep(pause)

    threading.Thread(target=loop, name=chore.__name__, daemon=True).start()


class _Closed(threading.Event):
    """A pause that fails each change. One left waiting would hold kernel locks that our own threads need."""

    def wait(self, timeout: float | None = None) -> bool:
        raise OSError(errno.ENOTCONN, "the workspace was unmounted")


class _Daemon:
    def __init__(self, workspace: Workspace, mount: Mount, transient: bool) -> None:
        self._workspace = workspace
        self._mount = mount
        self._transient = transient
        self._started = time.monotonic()
        self._guardian = guardian.start(workspace.path, mount.device)
        self._chores = [threading.Lock(), threading.Lock()]
        self._stopping = threading.RLock()
        self._is_closed = False
        self._exit_status = 1
        self._finished = trio.Event()

    def unmount(self, workspace: Workspace, peer: Peer, given: params.Unmount) -> dict[str, bool]:
        with self._stopping:
            if given.if_unused and not (
                self._transient and not workspace.ledger.marked and not workspace.sessions.runs
            ):
                return {"unmounted": False}
            if not self._is_closed:
                with workspace.history_lock:
                    self._mount.barrier()
                    if not self._mount.detach(given.force):
                        if given.if_unused:
                            return {"unmounted": False}
                        raise CowfsError(
                            "busy",
                            f"{workspace.path} is in use: a process has its directory or a file open there",
                            "leave it (`cd /`) and stop what runs there, or pass `--force`",
                        )
                    self._close()
            return {"unmounted": True}

    def _close(self) -> None:
        """Call with the history lock held. No change gets through from here on."""
        self._is_closed = True
        try:
            self._close_store()
            self._exit_status = 0
        finally:
            self._workspace.recorder.is_closed = True
            self._mount.stand_down()
            self._guardian.kill()
            self._guardian.wait()
            self._token.run_sync_soon(self._finished.set)

    def _close_store(self) -> None:
        workspace = self._workspace
        for guard in self._chores:
            guard.acquire()
        with workspace.lock:
            workspace.sessions.pause = _Closed()
            workspace.ledger.end_all()
        with contextlib.suppress(OSError, CowfsError):
            collecting.apply_retention(workspace)
        workspace.recorder.is_closed = True
        with workspace.lock:
            workspace.recorder.tree.on_restamp = lambda *_: None
            with contextlib.suppress(OSError):
                os.unlink(self._mount.socket or "")
            workspace.store.close()

    def _stop(self, if_unused: bool = False) -> None:
        given = params.Unmount(force=not if_unused, if_unused=if_unused)
        self.unmount(self._workspace, Peer(os.getpid(), os.geteuid()), given)

    def _stop_regardless(self) -> None:
        """Where even the unmount fails, the store is still closed. The mount is left dead."""
        try:
            self._stop()
        except (OSError, CowfsError) as error:
            log.error("stopping: %s", error)
            with self._stopping, self._workspace.history_lock:
                if not self._is_closed:
                    self._close()

    def make_durable(self) -> None:
        self._workspace.recorder.make_durable()

    def tidy(self) -> None:
        chores.tidy(self._workspace)

    def reap(self) -> None:
        with self._stopping:
            if not self._is_closed:
                self._guardian.poll()  # It would stay a zombie, had somebody killed it.
                marking.reap(self._workspace)
                if self._transient and time.monotonic() > self._started + _TRANSIENT_GRACE_SECONDS:
                    self._stop(if_unused=True)

    async def run(self, server: Server, on_ready: Callable[[], None]) -> NoReturn:
        self._token = trio.lowlevel.current_trio_token()

        async def serve_kernel() -> None:
            await self._mount.serve()
            await trio.to_thread.run_sync(self._stop_regardless)

        async def obey_signals() -> None:
            with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
                await trio.to_thread.run_sync(on_ready)
                async for _ in signals:
                    await trio.to_thread.run_sync(self._stop_regardless)

        _repeat(server.accept, 0)
        _repeat(self._mount.watcher.run_once, 0)
        _repeat(self._mount.nudger.run_once, 0)
        _repeat(self.make_durable, _SYNC_SECONDS, self._chores[0])
        _repeat(self.tidy, _TIDY_SECONDS, self._chores[1])
        _repeat(self.reap, _REAP_SECONDS)
        async with trio.open_nursery() as nursery:
            for task in (serve_kernel, obey_signals):
                nursery.start_soon(task)
            await self._finished.wait()
            with trio.move_on_after(2):
                while server.is_busy():
                    await trio.sleep(0.002)
            _exit(self._exit_status)
        raise AssertionError("unreachable")


def serve(
    path: str,
    settings: Settings,
    on_ready: Callable[[api.Status], None],
    *,
    transient: bool = False,
    detached: bool = False,
) -> NoReturn:
    """Raises CowfsError if it cannot mount. Otherwise the process ends when the mount does."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    workspace, warnings = _open(path, settings)
    logbook = Logbook(workspace.store.directory)
    socket = None
    try:
        _prepare_process(workspace)
        listener = listen(
            address := _socket_path(path, workspace.store.directory, settings), settings.guest_uid
        )
        socket = address
        workspace.recorder.kernel = mount = Mount(workspace.recorder, socket)
    except BaseException:
        if socket:
            os.unlink(socket)
        opening.close_workspace(workspace)
        raise
    daemon = _Daemon(workspace, mount, transient)
    service = Service(workspace, AGENT_METHODS)
    service.methods["unmount"] = Method(daemon.unmount, params.Unmount, is_for_guests=False)

    def announce() -> None:
        os.statvfs(path)  # It returns once the mount serves.
        status = describe_status(workspace, Peer(os.getpid(), os.geteuid()), params.Params())
        status["warnings"] += warnings
        on_ready(status)
        if detached:
            with contextlib.suppress(OSError):
                logbook.take_stderr()

    async def run() -> NoReturn:
        await daemon.run(Server(service, listener), announce)

    try:
        trio.run(run)
    except BaseException:
        log.exception("the daemon failed")
    _exit(1)
