"""`env`: the variables that `run` gives its command, for programs that it does not start."""

from cowfs import toolchains
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.locate import find_mount


@command("env", "", "print variables that git, pnpm and uv need here")
def env(call: Invocation) -> int:
    """`cowfs run` sets them for its command. In a shell:  eval "$(cowfs env)"

    Outside a mount there are none.
    """
    mount = find_mount(call.directory)
    variables = toolchains.variables(mount.workspace, call.directory) if mount else {}
    if call.json:
        call.print_json({"variables": variables})
    elif call.out.is_terminal:
        for line in toolchains.as_exports(variables).splitlines():
            call.out.line(line)
    else:
        call.out.write(toolchains.as_exports(variables).encode(errors="surrogateescape"))
    return 0
