"""Warnings about what a mount does not record or gets in the way of, such as processes that entered the
directory before it was mounted, nested workspaces and containers.
"""

import glob
import os
from collections.abc import Container, Iterator

from cowfs import toolchains
from cowfs.cli import roots
from cowfs.cli.invocation import Invocation
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import counted, shell_word, shortened
from cowfs.cli.output.terminal import Stream
from cowfs.daemon.system import broker_client
from cowfs.linux import fuse_conf
from cowfs.locate import is_within
from cowfs.protocol import api
from cowfs.store import registry
from cowfs.text.notices import obstacles

_MOST_NAMED = 5
_CONTAINER_FILES = ("compose*.y*ml", "docker-compose*.y*ml", ".devcontainer", ".devcontainer.json")


def partial_repository(workspace: str) -> Iterator[str]:
    if top := toolchains.repository_around(workspace):
        yield (
            f"only {os.path.relpath(workspace, top)} is recorded, not the rest of the repository {top} nor "
            f"its .git; `cowfs enable {shell_word(top)}` covers it all"
        )


def nested_histories(workspace: str) -> Iterator[str]:
    others = sorted(set(map(registry.workspace_of, registry.stores())) - {"", workspace})
    nested = [path for path in others if is_within(path, workspace) or is_within(workspace, path)]
    for path in [path for path in nested if os.path.isdir(path)][:_MOST_NAMED]:
        yield (
            f"{path}, {'inside' if is_within(path, workspace) else 'around'} this workspace, has a history "
            "of its own, and neither sees the other's changes. While nothing is mounted, a command uses the "
            f"one with the newest change, unless it is given `-C {shell_word(path)}`"
        )


def failing_tools(workspace: str) -> Iterator[str]:
    """Warns of tools that fail inside a mount unless they get the variables that `cowfs run` would set."""
    for remedy in toolchains.remedies(workspace, workspace):
        if remedy.is_needed:
            yield f"{remedy.tool} {remedy.trouble}. The remedy: {remedy.fix}"


def container_file(workspace: str) -> str | None:
    """Finds a Compose or dev container file, at the top of the project or one directory down."""
    patterns = [f"{above}{name}" for above in ("", "*/") for name in _CONTAINER_FILES]
    return next((path for pattern in patterns for path in glob.iglob(pattern, root_dir=workspace)), None)


def containers_shut_out(file: str) -> str:
    return (
        f"Docker cannot enter the mount, so a container of {file} that binds this project will not start "
        f"({fuse_conf.PATH} lacks user_allow_other, or the mount does not use it)"
    )


def blocked_containers(status: api.Status) -> Iterator[str]:
    workspace = status["workspace"]
    if os.geteuid() != 0 and not status["settings"]["allow_other"] and (file := container_file(workspace)):
        yield f"{containers_shut_out(file)}. `{broker_client.enabling_command(workspace)}` fixes that"


def without(status: api.Status, pids: Container[int]) -> api.Status:
    """Returns `status` without these processes in its list of those that bypass the mount."""
    return {**status, "bypassers": [found for found in status["bypassers"] if found["pid"] not in pids]}


def print_warnings(call: Invocation, out: Stream, status: api.Status) -> None:
    for warning in (*status["warnings"], *obstacles(status)):
        if warning != call.expiry_notice:
            out.labelled("warning", "yellow", warning)
    if not (bypassers := status["bypassers"]):
        return
    subject = counted(len(bypassers), "process is", "processes are")
    out.labelled(
        "warning", "yellow", f"{subject} bypassing the mount, so writes from there are NOT recorded:"
    )
    shown = sorted(bypassers, key=lambda found: found["pid"] != os.getppid())[: lists.SHORT_LIST]
    for found in shown:
        ours = " (ran this command)" if found["pid"] == os.getppid() else ""
        out.line(
            f"  {found['pid']:>7}  {shortened(found['command'], 40)}{ours}  ", (f"in {found['cwd']}", "dim")
        )
    if len(bypassers) > len(shown):
        out.line(
            (f"  ... and {len(bypassers) - len(shown):,} more (`cowfs status --json` lists them)", "dim")
        )
    call.hint('type `cd "$PWD"` in each such shell, and restart the other programs', out)


def announce(call: Invocation, status: api.Status, headline: str, **more: object) -> None:
    """Reports a new mount, with warnings about what it does not record or gets in the way of."""
    status = without(status, [os.getpid()])
    for look in (
        partial_repository,
        nested_histories,
        failing_tools,
    ):
        status["warnings"] = [*status["warnings"], *look(status["workspace"])]
    status["warnings"] += [*roots.unrecorded_git_directory(status), *roots.seen_only_by_run(status)]
    status["warnings"] += blocked_containers(status)
    if call.json:
        call.print_json({**status, **more})
    else:
        call.out.line(headline)
        print_warnings(call, call.out, status)
        if not status["bypassers"] and _cwd_is_in_a_detached_mount():
            call.hint('your shell is still in the mount that died: `cd "$PWD"` enters the new one')
    call.out.flush()


def _cwd_is_in_a_detached_mount() -> bool:
    try:
        os.statvfs(".")
    except OSError:
        return True
    return False
