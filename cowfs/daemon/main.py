"""Sets a daemon up: either a mount's first daemon, or a successor that takes the mount over."""

import contextlib
import dataclasses
import gc
import logging
import os
import resource
import socket
import stat
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import trio

from cowfs.agents.methods import METHODS as AGENT_METHODS
from cowfs.daemon import imports, launch, opening
from cowfs.daemon.handover import claims, next_command
from cowfs.daemon.handover.guardian import Guardian
from cowfs.daemon.handover.resume import resume_workspace
from cowfs.daemon.handover.state import CLAIMS_MEMFD, HandoverState
from cowfs.daemon.lifecycle import Daemon, covered, exit_now
from cowfs.daemon.log import DaemonLog
from cowfs.daemon.reconfigure import settings_of
from cowfs.daemon.server import Server, listen
from cowfs.errors import CowfsError
from cowfs.fs.handover import takeover
from cowfs.fs.mount import MountedFilesystem
from cowfs.linux import libc, processes, served_user
from cowfs.linux.isolated import IsolatedThreads
from cowfs.linux.memfd import Memfd
from cowfs.linux.threads import inside_the_mount
from cowfs.locate import is_within
from cowfs.protocol import api, params
from cowfs.rpc.dispatch import Dispatcher, Method
from cowfs.settings import Settings
from cowfs.store import location
from cowfs.workspace import further_roots
from cowfs.workspace.workspace import Peer, Workspace

OnReady = Callable[[api.Status], None]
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
    known = location.store_of(path, root_fd)
    earlier = None if known or settings.store else location.store_by_path(path)
    directory = (
        settings.store
        or known
        or (earlier if settings.adopt else None)
        or location.new_store_path(path, root_fd)
    )
    workspace = opening.open_workspace(
        path, root_fd, os.path.realpath(directory), settings, lambda: launch.refuse_if_mounted(path)
    )
    if earlier and not settings.adopt:
        return workspace, [
            f"{path} is a new directory, so it has a new history. "
            f"The history of the directory that was there before is in {earlier}; "
            f"if this is a copy of it, mount with `--store {earlier} --adopt`"
        ]
    return workspace, []


def _prepare_process(workspace: Workspace) -> None:
    os.chdir("/")
    imports.find_programs_elsewhere(covered(workspace))
    os.umask(0)  # Modes arrive with the caller's umask already applied.
    libc.share_one_heap()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    if workspace.settings.guest_uid is not None:
        libc.prctl(libc.PR_SET_DUMPABLE, 0)
    # Nodes and records form few cycles, and each full collection walks every one of them.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


def serve(
    path: str,
    settings: Settings,
    on_ready: OnReady,
    *,
    transient: bool = False,
    detached: bool = False,
    flags: Mapping[str, Any] | None = None,
) -> NoReturn:
    """Makes this process the daemon. Raises CowfsError if it cannot mount; otherwise it never returns."""
    handover = HandoverState()
    handover.workspace, handover.settings, handover.flags = (
        path,
        dataclasses.asdict(settings),
        dict(flags or {}),
    )
    handover.is_transient, handover.is_foreground = transient, not detached
    start(handover, Guardian(handover), on_ready)


def start(handover: HandoverState, guardian: Guardian, on_ready: OnReady) -> NoReturn:
    path, settings = handover.workspace, settings_of(handover.settings)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as undo:
        undo.callback(guardian.stop)
        workspace, warnings = _open(path, settings)
        undo.callback(opening.close_workspace, workspace)
        further_roots.serve(workspace, settings.also)
        handover.store = workspace.store.directory
        log_file = DaemonLog(handover.store)
        handover.command = next_command.command(next_command.this_installation(), covered(workspace))
        imports.read_from_underneath(covered(workspace))
        _prepare_process(workspace)
        handover.socket = _socket_path(path, handover.store, settings)
        listener = listen(handover.socket, user.uid if (user := served_user.user()) else settings.guest_uid)
        undo.callback(os.unlink, handover.socket)
        workspace.recorder.kernel = mount = MountedFilesystem(workspace.recorder, handover.socket)
        undo.pop_all()
    handover.device = mount.device
    if handover.command and (mount_fds := mount.handover_descriptors()):
        own = {
            "root": workspace.recorder.tree.root.fd,
            "listener": listener.fileno(),
            CLAIMS_MEMFD: Memfd().fd,
        }
        handover.descriptors = mount_fds | own

    def announce(daemon: Daemon) -> None:
        with inside_the_mount():
            IsolatedThreads(1).call(os.statvfs, path)  # It returns once the mount serves.
            if not handover.is_transient:
                further_roots.show_everywhere(workspace)
        status = daemon.status(workspace, Peer(os.getpid(), os.geteuid()), params.Params())
        mount.flocks.mirror(each["path"] for each in status["obstacles"] if each["kind"] == "flock")
        status["warnings"] += warnings
        on_ready(status)
        if not handover.is_foreground:
            with contextlib.suppress(OSError):
                log_file.take_stderr()

    _run(workspace, mount, listener, handover, guardian, announce)


def take_over(handover: HandoverState, guardian: Guardian) -> NoReturn:
    """Takes over a mount whose daemon has gone. If this fails too, the guardian has another try."""
    named = {*handover.descriptors.values(), handover.fd}
    others = [fd for fd in processes.own_descriptors() if fd not in named]
    for fd in named:
        os.set_inheritable(fd, False)
    log_file = DaemonLog(handover.store)
    try:
        if not handover.is_foreground:
            with contextlib.suppress(OSError):
                log_file.take_stderr()
        if handover.crashes_in_a_row:
            log.warning("the daemon died, and a new one is taking over")
        inherited = takeover.classify_descriptors(
            handover.device, handover.descriptors, others, handover.stuck_threads
        )
        workspace = resume_workspace(handover, inherited.files)
        workspace.recorder.kernel = mount = MountedFilesystem(workspace.recorder, handover.socket, inherited)
        _prepare_process(workspace)
        gc.enable()
    except (OSError, CowfsError) as error:
        log.error("cannot take over the mount: %s", error)
        exit_now(1)
    listener = socket.socket(fileno=handover.descriptors["listener"])
    _run(workspace, mount, listener, handover, guardian, lambda daemon: None)


def _run(
    workspace: Workspace,
    mount: MountedFilesystem,
    listener: socket.socket,
    handover: HandoverState,
    guardian: Guardian,
    on_ready: Callable[[Daemon], None],
) -> NoReturn:
    if handover.descriptors:
        memfd = Memfd(handover.descriptors[CLAIMS_MEMFD])
        workspace.save_claims = lambda: memfd.put(claims.describe(workspace.open_turns, workspace.sessions))
    daemon = Daemon(workspace, mount, handover, guardian)
    dispatcher = Dispatcher(workspace, AGENT_METHODS)
    dispatcher.methods |= {
        "status": Method(daemon.status, params.Params),
        "unmount": Method(daemon.unmount, params.Unmount, is_for_guests=False),
        "restart": Method(daemon.restart, params.Restart, is_for_guests=False),
        "keep": Method(daemon.keep, params.Keep, is_for_guests=False),
    }
    try:
        trio.run(daemon.run, Server(dispatcher, listener), lambda: on_ready(daemon))
    except BaseException:
        log.exception("the daemon failed")
    exit_now(1)
