"""`completion`: click's script for the user's shell, which calls cowfs back at each Tab."""

from click import shell_completion

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.parser import ROOT
from cowfs.errors import CowfsError

SHELLS = ("bash", "zsh", "fish")
_VARIABLE = "_COWFS_COMPLETE"


@command("completion", "SHELL", "print completions for bash, zsh or fish", choices=SHELLS)
def completion(call: Invocation, operands: list[str]) -> int:
    """For bash: cowfs completion bash > ~/.local/share/bash-completion/completions/cowfs"""
    shell = operands[0].lower()
    if shell not in SHELLS or not (completer := shell_completion.get_completion_class(shell)):
        raise CowfsError("usage", f"there are no completions for {shell!r}", "name bash, zsh or fish")
    script = completer(ROOT, {}, "cowfs", _VARIABLE).source()
    if call.json:
        call.print_json({"shell": shell, "script": script})
    else:
        call.out.write(script.encode())
    return 0


def answer(instruction: str) -> int:
    return shell_completion.shell_complete(ROOT, {}, "cowfs", _VARIABLE, instruction)
