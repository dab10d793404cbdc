"""Finds a database's server by its working directory, for the kinds that may have no file open."""

import re
from collections.abc import Iterator

from cowfs import units
from cowfs.history.live import LiveEntry
from cowfs.history.unit_locations import ChangeSite
from cowfs.history.versions import Version
from cowfs.linux.open_files import holders
from cowfs.restore.units.unit import PlanContext
from cowfs.store.chunks import Unavailable
from cowfs.store.records import meta_of

_LONGEST_PID = 10


def servers_of(context: PlanContext, kind: units.Kind, site: ChangeSite, main: bytes) -> Iterator[int]:
    """The pids of the unit's servers, in any container.

    The unit is the directory `site`, or the file `main` in it.
    """
    home = site.parent if kind.server_stands_above(main) else site
    if not kind.servers or home is None or home.node is None:
        return
    directory = context.reader.live.stat(home.node)
    markers, open_files = context.survey.markers(site), context.users.open_files
    written = markers.entry(kind.pid_file or main) if kind.pid_file or main else None
    owner = (written.info if written else directory).st_uid
    recorded_pid = _pid_in(context, written) if kind.pid_file else None
    place = holders.FileIdentity(b"", directory.st_dev, directory.st_ino, home.node.id)
    for pid in open_files.processes:
        is_server = holders.command_of(pid) in kind.servers
        # The last of a process's pids is the one in its own namespace, which is what it would have written.
        is_recorded = recorded_pid is not None and holders.status_numbers(pid, b"NSpid")[-1:] == [
            recorded_pid
        ]
        # A container's server is often pid 1, and so is the first process of every other namespace.
        if not is_server and not (is_recorded and recorded_pid != 1):
            continue
        works_there = open_files.has_current_directory(pid, place)
        if works_there is None and is_server and (is_recorded or not kind.pid_file):
            # Another user's working directory is hidden, so go by who owns what the server wrote.
            works_there = owner in holders.status_numbers(pid, b"Uid")
        if works_there:
            yield pid


def _pid_in(context: PlanContext, entry: LiveEntry | None) -> int | None:
    if entry is None:
        return None
    try:
        head = context.reader.versions.read(
            Version(meta_of(entry.info, None), node=entry.node), 0, _LONGEST_PID
        )
    except Unavailable:
        return None
    return int(digits[0]) if (digits := re.match(rb"\d+", head)) else None
