"""What `cowfs run --harness` decides for a harness that was typed at a shell: which directories to record."""

import os

from cowfs import toolchains
from cowfs.agents import installed
from cowfs.agents.harnesses import HARNESSES, Harness
from cowfs.agents.install.harnesses import expanded
from cowfs.cli import roots
from cowfs.daemon import enabled
from cowfs.daemon.system import locations
from cowfs.errors import CowfsError
from cowfs.linux import binds, namespaces
from cowfs.locate import find_mount, is_within, mounts, outside_git_directory, state_home
from cowfs.store import pointers
from cowfs.store.unmounted_spans import FILE_CLOCK_LAG_NS


def only_asks_for_help(arguments: list[str]) -> bool:
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    is_alone = len(arguments) == 1 and arguments[0] in ("-h", "-v", "-V")
    return is_alone or "--help" in options or "--version" in options


def workspace_for(directory: str) -> str | None:
    """The directory to record, or None if that would be all of the home directory or more."""
    if mount := find_mount(directory):
        return mount.workspace
    if holding := [each for each in enabled.workspaces() if is_within(directory, each)]:
        return holding[0]
    # A repository of dotfiles may have the home directory as its top.
    home = os.path.realpath(os.path.expanduser("~"))
    repository = toolchains.repository_of(directory)
    if repository and not is_within(home, repository):
        return repository
    if is_within(home, directory):
        return None
    above = directory
    while not is_within(home, above):
        if pointers.follow(above):
            return above  # Its history stays in one piece.
        above = os.path.dirname(above)
    return directory


def is_covered_by_an_outer_run(directory: str) -> bool:
    """Whether this process belongs to a `run` that records the directory as a further root.

    With a root such as the home directory, cowfs's stores are read-only here, so nothing could be mounted.
    """
    if find_mount(directory) or os.access(state_home(), os.W_OK):
        return False
    return any(binds.is_shown(directory, mount.device) for mount in mounts())


def git_roots(workspace: str) -> list[str]:
    """The git directory of a linked worktree or submodule, if it can be recorded as a further root."""
    directory = outside_git_directory(workspace)
    if not directory or roots.workspace_recording(directory) or locations.holding(workspace):
        return []
    return [directory] if _may_make_a_namespace() else []


def _may_make_a_namespace() -> bool:
    if (child := os.fork()) == 0:
        try:
            namespaces.enter()
        except CowfsError:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def with_hooks(program: str) -> Harness | None:
    """The installed harness that `program` starts, if there is one."""
    found = (each for each in HARNESSES.values() if each.program == os.path.basename(program))
    return next((each for each in found if installed.places(each.name)), None)


def without_its_service(words: list[str]) -> list[str]:
    """Changes a harness's command line so that the harness runs its tools itself.

    Further roots are mounted only for the command's own processes, so a background service that was started
    earlier would change them unrecorded.
    """
    harness = with_hooks(words[0])
    if harness is None or not harness.service_path or not expanded(harness.service_path).exists():
        return words
    if any(word.partition("=")[0] in (harness.service_bypass, *harness.service_words) for word in words):
        return words
    return [words[0], harness.service_bypass, *words[1:]]


def was_heard_since(harness: Harness, started: float) -> bool:
    return installed.time_of(harness.name, "heard") >= started - FILE_CLOCK_LAG_NS / 1e9
