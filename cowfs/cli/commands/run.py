"""`run`: runs one command as one turn, and mounts the workspace first if necessary."""

import os
import shlex
import time
from contextlib import suppress
from typing import NoReturn, cast

from cowfs import settings, toolchains
from cowfs.agents import installed
from cowfs.cli import harness_run, restores, roots, transient_mount
from cowfs.cli.decorator import command
from cowfs.cli.fork_run import run_in_fork
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import LABEL, SESSION, SETTINGS, Option
from cowfs.cli.output import lists, mount_warnings
from cowfs.cli.output.phrases import counted, shell_word, titled
from cowfs.cli.setting_flags import given_settings
from cowfs.cli.subreaper import Subreaper
from cowfs.client import Client
from cowfs.daemon import enabled
from cowfs.errors import CowfsError
from cowfs.linux import exec
from cowfs.linux.processes import lineage
from cowfs.locate import find_mount, fork_holding, is_within, mounts, outside_git_directory
from cowfs.protocol import api

_LABEL_LENGTH = 1000
_NO_DAEMON = ("not_mounted", "dead_mount", "disconnected")
_MOST_ATTEMPTS = 20


@command(
    "run",
    "CMD...",
    "run CMD as one turn, mounting if need be",
    LABEL,
    SESSION,
    Option("--undo-on-failure", "", "undo the turn unless CMD exits with 0"),
    Option("--harness", "", "CMD is an agent harness: cover the whole repository, as `shell-init` does"),
    Option("--fork", "NAME", "run CMD in that fork instead, which is made from the present if it is new"),
    *SETTINGS,
)
def run(
    call: Invocation,
    operands: list[str],
    label: str | None,
    session: str | None,
    undo_on_failure: bool,
    fork: str | None,
    harness: bool,
    **options: object,
) -> int:
    """Afterwards `cowfs show` lists what it changed, and `cowfs undo` takes that back. With nothing
    mounted, it covers the workspace that holds the current directory, or else the directory itself.

    It exits with CMD's status, or with 125 if cowfs fails. The settings apply only if it has to mount,
    except --also and --protect, which hold for this command.
    """
    if fork is not None:
        of_a_turn = {"label": label, "session": session, "undo_on_failure": undo_on_failure or None}
        return run_in_fork(call, fork, operands, of_a_turn | options)

    def report_at_once(error: CowfsError) -> None:
        call.report(error)
        call.out.flush()

    def variables() -> dict[str, str]:
        mount = find_mount(directory)
        return toolchains.variables(mount.workspace, directory) if mount else {}

    directory = call.directory
    if harness and (forked := fork_holding(directory)):
        call.err.line(("cowfs: ", "dim"), f"this is a fork of {forked}, so no turns are recorded")
        _become(call, operands)
    if harness and harness_run.is_covered_by_an_outer_run(directory):
        _become(call, operands)
    client = call.client()
    if client.directory != directory:
        raise CowfsError(
            "no_workspace", f"{directory} no longer exists", "`cd` elsewhere, or bring it back: `cowfs undo`"
        )
    workspace = _choose_for_harness(call, operands) if harness else None
    git_roots = harness_run.git_roots(workspace) if workspace else []
    flags = given_settings(call, options)
    if workspace and (git_roots or settings.load(workspace, enabled.with_flags(workspace, flags)).also):
        operands = harness_run.without_its_service(operands)
    started = time.time()
    keeper = Subreaper(operands, directory, report_at_once, variables)
    label = shlex.join(operands)[:_LABEL_LENGTH] if label is None else label
    # These hold for this command alone, whether or not it is the one that mounts.
    own: dict[str, object] = {name: flags.pop(name) for name in ("also", "protect") if name in flags}
    if git_roots:
        own["also"] = [*cast(list[str], own.get("also", [])), *git_roots]
    settings.from_flags(own)
    params = {"pid": keeper.pid, "label": label, "session": session, "protect": own.get("protect")}
    try:
        opened, mounted = _open_turn(call, client, params, flags, workspace)
        further = _further_roots(client, opened, own)
        warnings = _warn(call, client, opened, mounted, keeper.pid, further["warnings"])
        git_directory = outside_git_directory(workspace) if workspace else None
        with transient_mount.keeping([*further["kept"], *filter(None, [git_directory])]):
            status = keeper.run(further)
        os.chdir("/")
        # After a hang-up there is no terminal to write to.
        with suppress(OSError):
            _close_turn(call, client, opened, status, warnings, undo=undo_on_failure and status != 0)
            if harness:
                _check_hooks(call, client, opened, operands[0], started)
        call.err.discard_if_unwritable()
    except CowfsError as error:
        if harness:
            bypass = f"`command {shell_word(operands[0])}` starts it unrecorded"
            raise CowfsError(
                error.code, error.message, "; or ".join(filter(None, [error.hint, bypass]))
            ) from None
        raise
    finally:
        client.close()
        transient_mount.release(directory)
    return status


def _choose_for_harness(call: Invocation, words: list[str]) -> str:
    """Returns the directory to record. If there is none, this process becomes the harness."""
    directory = call.directory
    if not harness_run.only_asks_for_help(words[1:]):
        if workspace := harness_run.workspace_for(directory):
            if not (find_mount(directory) or os.path.lexists(f"{workspace}/.git")):
                call.err.line(("cowfs: ", "dim"), f"this is no repository, so {workspace} is recorded")
                call.err.flush()
            return workspace
        call.warn(f"cowfs does not cover all of {directory} unasked, so {words[0]} is NOT recorded here")
    _become(call, words)


def _become(call: Invocation, words: list[str]) -> NoReturn:
    call.err.flush()
    directory = call.directory
    try:
        os.chdir(directory)
        exec.become(words, directory, {})
    except OSError as error:
        call.report(CowfsError("unavailable", f"cannot run {words[0]}: {error.strerror}"))
        call.err.flush()
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None


def _check_hooks(call: Invocation, client: Client, opened: api.Run, program: str, started: float) -> None:
    """Warns of an installed harness that changed files without calling its hooks, and tells `doctor`."""
    harness = harness_run.with_hooks(program)
    if harness is None or harness_run.was_heard_since(harness, started):
        return
    with suppress(CowfsError):
        if any(turn["marked"] for turn in _turns_inside(client, opened)):
            installed.note(harness.name, "heard")
        elif any(client.show(opened["ref"], limit=1)["counts"].values()):
            installed.note(harness.name, "silent")
            if not call.json:
                call.warn(
                    f"{harness.title} did not call cowfs's hooks, so all that it changed is the one turn "
                    f"{opened['ref']}; `cowfs doctor` checks them"
                )


def _open_turn(
    call: Invocation, client: Client, params: dict[str, object], flags: dict[str, object], chosen: str | None
) -> tuple[api.Run, api.Status | None]:
    """Opens the turn, mounting if necessary. Also returns the mount's status if this call mounted it.

    It retries, because another `run` may mount or unmount until this process has its current directory inside
    the mount.
    """
    mounted_here = None
    attempts = 0
    while not (opened := _enter_and_open(client, params)):
        from cowfs.daemon import launch

        attempts += 1
        if attempts > _MOST_ATTEMPTS:
            raise CowfsError(
                "mount_failed",
                f"cannot enter the mount over {client.directory}",
                "`cowfs status` describes it",
            )
        workspace = chosen or _workspace_to_mount(client)
        try:
            mounted_here = launch.mount(workspace, enabled.with_flags(workspace, flags), transient=True)
        except CowfsError as error:
            is_race = error.code in ("already_mounted", *_NO_DAEMON) and not _holds_a_mount(workspace)
            if not is_race or attempts == _MOST_ATTEMPTS:
                raise
            time.sleep(0.1)
    if not mounted_here and (ignored := [name for name in flags if name != "store"]):
        names = ", ".join(f"--{name.replace('_', '-')}" for name in ignored)
        call.warn(f"the workspace is mounted already and keeps its settings, so this has no effect: {names}")
    return opened, mounted_here


def _further_roots(client: Client, opened: api.Run, flags: dict[str, object]) -> api.Roots:
    try:
        return roots.ask_for(client, flags)
    except CowfsError:
        client.call("end", {"ref": opened["ref"]})
        raise


def _warn(
    call: Invocation,
    client: Client,
    opened: api.Run,
    mounted: api.Status | None,
    keeper: int,
    more: list[str],
) -> dict[str, object]:
    """Prints the mount's warnings before the command starts.

    With --json it only returns them for the summary.
    """
    # Leave out this process's ancestors. They only wait for the command, and the caller's shell nearly always
    # has its current directory underneath the mount.
    ours = {keeper, *(process.pid for process in lineage(os.getpid()))}
    status = mount_warnings.without(mounted or client.status(), ours)
    if opened["ref"] != str(opened["id"]):
        # This is a step inside another run or an agent's turn, which has shown the warnings already.
        status["warnings"], status["bypassers"] = [], []
    else:
        status["warnings"] += mount_warnings.partial_repository(status["workspace"])
        status["roots"] = client.status()["roots"] if mounted else status["roots"]
        status["warnings"] += roots.unrecorded_git_directory(status)
        status["warnings"] += mount_warnings.blocked_containers(status)
    status["warnings"] = list(dict.fromkeys([*status["warnings"], *more]))
    if mounted:
        status["warnings"] += mount_warnings.nested_histories(status["workspace"])
    if not call.json:
        with suppress(OSError):
            mount_warnings.print_warnings(call, call.err, status)
    return {key: value for key in ("warnings", "bypassers", "obstacles") if (value := status.get(key))}


def _enter_and_open(client: Client, params: dict[str, object]) -> api.Run | None:
    """Changes into the mount and opens the turn. Returns None if no daemon is serving.

    A descriptor in the mount is opened first, so that another `run` cannot unmount in between.
    """
    if (mount := find_mount(client.directory)) is None:
        return None
    try:
        hold = os.open(mount.workspace, os.O_PATH)
    except OSError:
        return None
    try:
        if os.fstat(hold).st_dev != mount.device:
            return None
        opened: api.Run = client.call("run", params)
        # Enter by path: the directory that this process started in may lie underneath the mount.
        os.chdir(mount.workspace)
        # The command's process does the same, and reports a failure.
        with suppress(OSError):
            os.chdir(client.directory)
        return opened
    except OSError:
        return None
    except CowfsError as error:
        if error.code not in _NO_DAEMON:
            raise
        return None
    finally:
        os.close(hold)


def _holds_a_mount(directory: str) -> bool:
    return any(mount.workspace != directory and is_within(mount.workspace, directory) for mount in mounts())


def _workspace_to_mount(client: Client) -> str:
    """The known workspace that holds the directory, so that its history stays in one piece."""
    if mount := find_mount(client.directory):
        return mount.workspace
    try:
        return client.status()["workspace"]
    except CowfsError:
        return client.directory  # Mounting reports whatever is really wrong.


def _close_turn(
    call: Invocation, client: Client, opened: api.Run, status: int, warnings: dict[str, object], undo: bool
) -> None:
    """Ends the turn and reports on it.

    A failure here is only printed, since `run` exits with the command's status.
    """
    summary: dict[str, object] = {**opened, "status": status, **warnings}
    try:
        if refused := client.call("end", {"ref": opened["ref"]}).get("refused"):
            summary["refused"] = refused
            if not call.json:
                lists.print_refusals(call.err, refused, everything=False)
        if undo:
            summary["undo"] = _undo(call, client, opened)
        elif call.err.is_terminal and not call.json:
            _print_summary(call, client, opened)
    except CowfsError as error:
        if error.code in _NO_DAEMON:
            error = CowfsError(
                error.code,
                "the cowfs daemon went away while the command ran" + ", so nothing was undone" * undo,
                f"`cowfs mount` starts it again; `cowfs undo {opened['ref']}` takes back what it recorded",
            )
        summary["error"] = error.as_json()
        if not call.json:
            call.err.labelled("error", "red", error.message)
            if error.hint:
                call.hint(error.hint)
    if call.json:
        call.err.json(summary)


def _turns_inside(client: Client, opened: api.Run) -> list[api.Turn]:
    """Returns the turns that the command opened itself, as an agent with hooks does.

    If the run was only a step, the session's other turns are not its own.
    """
    if opened["ref"] != str(opened["id"]):
        return []
    turns = client.log(session=opened["session"], n=0)["turns"]
    return [turn for turn in turns if turn["id"] > opened["id"]]


def _undo(call: Invocation, client: Client, opened: api.Run) -> api.Report:
    refs = [*(str(turn["id"]) for turn in _turns_inside(client, opened)), opened["ref"]]
    report = restores.request(call, client, "undo", {"refs": refs, **lists.page(call.json)})
    if not call.json:
        retry = f"undo {refs[0]}" if len(refs) == 1 else f"undo --session {shell_word(opened['session'])}"
        restores.print_report(call, call.err, report, retry)
    return report


def _print_summary(call: Invocation, client: Client, opened: api.Run) -> None:
    if inner := [turn for turn in _turns_inside(client, opened) if turn["marked"]]:
        listed = call.pastable(f"`cowfs log --session {shell_word(opened['session'])}`")
        call.err.line(("cowfs: ", "dim"), f"the command made {counted(len(inner), 'turn')}; see {listed}")
        return
    shown = client.show(opened["ref"], limit=1)
    lead = ("cowfs: ", "dim"), titled(opened["ref"])
    lists.print_stakes(call.err, shown, *lead, " ")
    if shown["coverage"] != "full":
        advice = f"; coverage is {shown['coverage']}, `cowfs show {opened['ref']}` says why"
    elif any(shown["counts"].values()) and not shown["undone"]:
        advice = f"; `cowfs undo {opened['ref']}` takes it back"
    elif shown.get("meanwhile"):
        advice = f"; other processes changed files while it ran, `cowfs show {opened['ref']}` names them"
    else:
        call.err.line(*lead, " left nothing to undo")
        return
    call.err.line(*lead, ": ", *lists.tally(shown["counts"]), call.pastable(advice))
