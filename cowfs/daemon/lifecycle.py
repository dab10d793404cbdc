"""A running daemon: its background jobs, and its end by an unmount or by a handover to a successor."""

import contextlib
import errno
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec
import trio

from cowfs.daemon import chores
from cowfs.daemon.handover import next_command
from cowfs.daemon.handover.guardian import STOP_SIGNALS, Guardian, start_successor
from cowfs.daemon.handover.state import HandoverState
from cowfs.daemon.reconfigure import next_settings, require_same_settings
from cowfs.daemon.server import Server
from cowfs.daemon.supervisor import Supervisor
from cowfs.errors import CowfsError
from cowfs.fs.mount import MountedFilesystem
from cowfs.linux import libc, processes, served_user
from cowfs.linux.process_exits import Exits
from cowfs.linux.threads import inside_the_mount
from cowfs.protocol import api, params
from cowfs.rpc.status import status as describe_status
from cowfs.store import location, registry
from cowfs.upkeep import chunking, gc, idle
from cowfs.workspace import further_roots, marking
from cowfs.workspace.workspace import Peer, Workspace

_SYNC_SECONDS = 0.4
_TIDY_SECONDS = 0.2
_ABANDONED_TURNS_SECONDS = 1.0
_TRANSIENT_GRACE_SECONDS = 5
_DRAIN_SECONDS = 2

log = logging.getLogger("cowfs")


def exit_now(status: int) -> NoReturn:
    """An ordinary exit would join the threads that wait on the device."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


class _Closed(threading.Event):
    """Replaces the event that paused changes wait on, and fails them instead.

    A change that kept waiting would hold kernel locks that the daemon's own threads need.
    """

    def wait(self, timeout: float | None = None) -> bool:
        raise OSError(errno.ENOTCONN, "the workspace was unmounted")


class Daemon:
    """Serves one mount and its control socket until it unmounts or hands over."""

    def __init__(
        self, workspace: Workspace, mount: MountedFilesystem, handover: HandoverState, guardian: Guardian
    ) -> None:
        self._workspace = workspace
        self._recorder = workspace.recorder
        self._mount = mount
        self._handover = handover
        self._guardian = guardian
        self._started = time.monotonic()
        self._stopping = threading.RLock()
        self._is_closed = False
        self._exit_status = 1
        self._finished = trio.Event()

    async def run(self, server: Server, on_ready: Callable[[], None]) -> NoReturn:
        self._server = server
        self._token = trio.lowlevel.current_trio_token()
        self._handover.serving_since = time.monotonic()
        self._handover.save()
        with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

            async def serve_kernel() -> None:
                await self._mount.serve()
                await trio.to_thread.run_sync(self._stop_regardless)

            async def obey_signals() -> None:
                await trio.to_thread.run_sync(on_ready)
                async for _ in signals:
                    await trio.to_thread.run_sync(self._stop_regardless)

            async with trio.open_nursery() as nursery:
                self._start_background_work(Supervisor(nursery))
                for task in (serve_kernel, obey_signals):
                    nursery.start_soon(task)
                await self._finished.wait()
                with trio.move_on_after(_DRAIN_SECONDS):
                    while server.is_busy():
                        await trio.sleep(0.002)
                exit_now(self._exit_status)
        raise AssertionError("unreachable")

    # Background work

    def _start_background_work(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._exits = Exits(supervisor.wake)
        self._server.around_calls = self._on_call
        for job in (self._server.accept, self._exits.await_exit, *self._mount.jobs()):
            supervisor.run_forever(job)
        self._mount.on_extra_mount = self._serve_extra_mount
        for serve in self._mount.inherited_extra_mounts():
            supervisor.run_once(serve)
        supervisor.run_once(self._finish_takeover)
        supervisor.run_once(self._replace_a_lost_guardian)
        supervisor.when_woken(self._make_durable, _SYNC_SECONDS)
        supervisor.when_woken(self._tidy, _TIDY_SECONDS)
        supervisor.when_woken(self._end_abandoned_turns, _ABANDONED_TURNS_SECONDS)

    def _serve_extra_mount(self, serve: Callable[[], None]) -> None:
        if self._handover.descriptors:
            self._handover.descriptors |= self._mount.handover_descriptors()
            self._handover.save()
        self._supervisor.run_once(serve)

    def _on_call(self) -> None:
        self._supervisor.wake()
        self._mount.watcher.keep_scanning()
        if self._mount.follow_rename():
            registry.note_workspace(self._handover.store, self._recorder.path)
            location.remember(self._recorder.path, self._recorder.tree.root.fd, self._handover.store)

    def _on_change(self) -> None:
        """Called at the first change after an idle period.

        That proves the start-up worked, so the count of crashes is reset.
        """
        self._supervisor.wake()
        if self._handover.crashes_in_a_row:
            self._handover.crashes_in_a_row = 0
            self._handover.save()

    def _go_idle(self) -> None:
        """Call with the lock held."""
        self._recorder.go_idle()
        self._recorder.sessions.forget_processes()
        self._recorder.sessions.alarm = self._on_change

    def _is_active(self) -> bool:
        return self._recorder.sessions.alarm is None or self._server.is_busy()

    def _finish_takeover(self) -> None:
        def on_answered() -> None:
            self._handover.stuck_threads = []
            with self._recorder.lock:
                self._go_idle()

        self._mount.finish_takeover(on_answered)

    def _make_durable(self) -> float:
        was_active = self._is_active()
        self._recorder.make_durable()
        return 0 if was_active else math.inf

    def _tidy(self) -> float:
        chores.tidy(self._workspace)
        if self._server.is_busy() or not idle.is_quiet(self._workspace.store):
            return 0
        self._recorder.make_durable()
        with self._recorder.lock:
            if not idle.is_quiet(self._workspace.store):
                return 0
            self._go_idle()
            wait = idle.seconds_until_due(self._workspace)
        if wait > 0:
            libc.trim_heap()  # glibc would keep the pages of the busiest moment.
        return wait

    def _end_abandoned_turns(self) -> float:
        if not self._stopping.acquire(blocking=False):
            return 0
        try:
            was_active, workspace = self._is_active(), self._workspace
            if marking.end_abandoned(workspace):
                self._supervisor.wake()
            if self._is_unused() and time.monotonic() > self._started + _TRANSIENT_GRACE_SECONDS:
                self._stop(if_unused=True)
            return math.inf if self._watch_claims() and not was_active and not self._is_unused() else 0
        finally:
            self._stopping.release()

    def _watch_claims(self) -> bool:
        """Watches each claimed process for its exit.

        Returns False if polling is needed too, because the kernel does not report when a process group
        becomes empty.
        """
        with self._recorder.lock:
            claims, marked = dict(self._recorder.sessions.claims), set(self._recorder.open_turns.marked)
        watched = [
            (processes.start_time(pid) == claim.started and self._exits.watch(pid))
            or marked.isdisjoint(claim.sessions)
            for pid, claim in claims.items()
        ]
        return all(watched)

    def _is_unused(self) -> bool:
        return (
            self._handover.is_transient
            and not self._workspace.open_turns.marked
            and not self._recorder.sessions.runs
        )

    def _replace_a_lost_guardian(self) -> None:
        """Re-execs the daemon if its guardian is killed, as one must be forked before any thread starts."""
        if self._guardian.wait() and self._handover.descriptors:
            log.warning("the guardian was killed, so the daemon restarts")
            self._hand_over(in_place=True)

    # Methods of the protocol

    def status(self, workspace: Workspace, peer: Peer, given: params.Params) -> api.Status:
        status = describe_status(workspace, peer, given)
        status["outlives_daemon"], status["restarts"] = (
            bool(self._handover.descriptors),
            self._handover.restarts,
        )
        if self._mount.is_accelerated and not self._handover.descriptors:
            cause = self._mount.why_no_handover or "its Python lies inside the workspace"
            status["warnings"].append(f"the mount will not outlive its daemon: {cause}")
        return status

    def keep(self, workspace: Workspace, peer: Peer, given: params.Keep) -> api.Status:
        with self._stopping:
            workspace.require_open()
            require_same_settings(workspace, given.settings)
            self._handover.is_transient = False
            self._handover.save()
        with inside_the_mount():
            further_roots.show_everywhere(workspace)
        return self.status(workspace, peer, given)

    def restart(self, workspace: Workspace, peer: Peer, given: params.Restart) -> dict[str, int]:
        """Replies, and then hands over. The caller sees its connection close when this daemon has gone."""
        handover = self._handover
        with self._stopping:
            command = handover.command
            if given.installation and not served_user.user():  # Root runs only its own copy.
                command = next_command.command(msgspec.to_builtins(given.installation), covered(workspace))
            if not handover.descriptors or not command:
                cause = "without the accelerator" if command else "from a Python that lies inside it"
                raise CowfsError(
                    "unsupported",
                    f"no new daemon can take over {workspace.path} {cause}",
                    "`cowfs unmount` and `cowfs mount` replace the daemon; programs must then reopen files",
                )
            handover.flags, handover.settings = next_settings(workspace, handover.flags, given)
            handover.command = command
        self._supervisor.run_once(lambda: self._hand_over(in_place=handover.is_foreground))
        return {"pid": os.getpid()}

    def unmount(self, workspace: Workspace, peer: Peer, given: params.Unmount) -> dict[str, bool]:
        with self._stopping:
            if given.if_unused and not self._is_unused():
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
                    workspace.store.state.is_between_runs = given.if_unused
                    self._close()
            return {"unmounted": True}

    # Handing over and stopping

    def _hand_over(self, in_place: bool) -> None:
        """Stops between two operations and leaves the turns open for the successor.

        With `in_place`, this process execs the successor, so that a parent which waits for its pid goes on
        waiting.
        """
        self._server.drain(_DRAIN_SECONDS)
        with self._stopping, self._workspace.history_lock:
            if self._is_closed:
                return
            try:
                self._supervisor.stop_chores()
                self._mount.stop_calling_in()
                self._recorder.lock.acquire()
                self._recorder.open_turns.publish()
                self._workspace.flush()
                self._handover.is_planned = True
                self._handover.save()
                if in_place or self._guardian.has_ended():
                    self._guardian.stop()
                    start_successor(self._handover)
            except Exception:
                log.exception("the restart failed")
                exit_now(1)
            exit_now(0)

    def _close(self) -> None:
        """Ends the turns and closes the store.

        Every way of stopping goes through here. Call with the history lock held.
        """
        workspace, recorder = self._workspace, self._recorder
        self._is_closed = True
        try:
            self._handover.descriptors = {}
            with contextlib.suppress(OSError):
                self._handover.save()
            self._supervisor.stop_chores()
            with recorder.lock:
                recorder.sessions.pause = _Closed()
                recorder.open_turns.end_all()
            with contextlib.suppress(OSError, CowfsError):
                chunking.chunk_everything(workspace)
                gc.apply_retention(workspace)
            recorder.is_closed = True
            with recorder.lock:
                recorder.tree.on_restamp = lambda *_: None
                with contextlib.suppress(OSError):
                    os.unlink(self._handover.socket)
                workspace.store.close()
            self._exit_status = 0
        finally:
            recorder.is_closed = True
            self._mount.stop_calling_in()
            self._guardian.stop()
            self._token.run_sync_soon(self._finished.set)

    def _stop(self, if_unused: bool = False) -> None:
        given = params.Unmount(force=not if_unused, if_unused=if_unused)
        self.unmount(self._workspace, Peer(os.getpid(), os.geteuid()), given)

    def _stop_regardless(self) -> None:
        """Unmounts by force. If even that fails, it still closes the store, and leaves a dead mount."""
        try:
            self._stop()
        except (OSError, CowfsError) as error:
            log.error("stopping: %s", error)
            with self._stopping, self._workspace.history_lock:
                if not self._is_closed:
                    self._close()


def covered(workspace: Workspace) -> dict[str, int]:
    """The real directories that our mounts hide."""
    return {workspace.path: workspace.recorder.tree.root.fd}
