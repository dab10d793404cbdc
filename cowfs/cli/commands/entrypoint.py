"""`entrypoint`: the command line of a container's first process."""

import os

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import SETTINGS, Option


def _or_variable(flag: str, metavar: str, summary: str) -> Option:
    return Option(flag, metavar, summary, envvar=f"COWFS_{flag[2:].upper()}")


@command(
    "entrypoint",
    "CMD...",
    "mount, run CMD and unmount, as a container's first process",
    _or_variable("--user", "UID:GID", "who runs the command; by default the workspace's owner"),
    _or_variable("--workspace", "DIR", "the directory to protect; by default the current one"),
    _or_variable("--label", "TEXT", "what `log` calls it"),
    _or_variable("--session", "NAME", "the session that it belongs to"),
    *(option for option in SETTINGS if option.name not in ("allow_other", "guest_uid")),
)
def entrypoint(
    call: Invocation,
    operands: list[str],
    user: str | None,
    workspace: str | None,
    label: str | None,
    session: str | None,
    **settings: object,
) -> int:
    """CMD runs inside the mount with no privileges. Put the history, `--store`, on a volume.

    Each option is also a variable: --user is COWFS_USER, --keep-turns is COWFS_KEEP_TURNS.
    """
    from cowfs.container.entrypoint import Job, run

    given = {name: value for name, value in {**settings, "store": call.store}.items() if value is not None}
    directory = os.path.join(call.directory, workspace or "")
    return run(Job(operands, user, label, session), directory, given, call.warn)
