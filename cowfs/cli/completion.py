"""`completion`: a script for the user's shell, made from the table of commands."""

import shlex
from argparse import Namespace
from collections.abc import Iterator

from cowfs.cli.commands import COMMANDS, Command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import COMMON, Option
from cowfs.errors import CowfsError

# Both shells find the command as the first word that is no option and no value of one.
_SH_FIND_COMMAND = """\
  local word command= skip= offered=
  for word in "${before[@]}"; do
    if [[ -n $skip ]]; then skip=; continue; fi
    case $command:$word in
      *:-C | *:--store) skip=1 ;;
      *:--) command=-- ; break ;;
      *:-* | *:=) ;;
      :*) command=$word ;;
      quarantine:*) command="quarantine $word" ;;
    esac
  done
"""
_BASH = """\
_cowfs() {{
  local before=("${{COMP_WORDS[@]:1:COMP_CWORD-1}}") current=${{COMP_WORDS[COMP_CWORD]}}
{body}
  mapfile -t COMPREPLY < <(compgen -W "$offered" -- "$current")
}}
complete -o default -F _cowfs cowfs
"""
_ZSH = """\
#compdef cowfs
_cowfs() {{
  local before=("${{(@)words[2,CURRENT-1]}}") current=${{words[CURRENT]}}
{body}
  compadd -- ${{=offered}} || _files
}}
if [[ $funcstack[1] == _cowfs ]]; then _cowfs; else compdef _cowfs cowfs; fi
"""
_FISH = """\
function __cowfs_command_is
    set -l words (commandline -opc)
    set -e words[1]
    set -l found
    while set -q words[1]
        switch $words[1]
            case -C --store
                set -e words[1]
            case --
                return 1
            case '-*'
            case '*'
                if test -z "$found" -o "$found" = quarantine
                    set -a found $words[1]
                end
        end
        set -e words[1]
    end
    test "$found" = "$argv"
end
"""


def completion(call: Invocation, args: Namespace) -> int:
    shell = args.operands[0].lower()
    if shell not in _SHELLS:
        raise CowfsError("usage", f"there are no completions for {shell!r}", "name bash, zsh or fish")
    script = _fish() if shell == "fish" else _SHELLS[shell].format(body=_sh_body())
    if call.json:
        call.print_json({"shell": shell, "script": script})
    else:
        call.out.write(script.encode())
    return 0


_SHELLS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}


def _operand_words() -> dict[str, dict[str, str]]:
    """The fixed words that may follow each command, with their summaries. No command is the empty string."""
    words: dict[str, dict[str, str]] = {"": {}, "quarantine": {}, "completion": dict.fromkeys(_SHELLS, "")}
    for command in COMMANDS.values():
        group, _, name = command.name.rpartition(" ")
        words[group][name] = command.summary
        if "REF" in command.operands:
            words[command.name] = {"last": "the newest marked turn that changed something"}
    words[""]["quarantine"] = "see, bring back or erase displaced files"
    return words


def _options(command: Command) -> tuple[Option, ...]:
    return (*command.options, *COMMON, Option("--help", "", "list the options"))


def _sh_body() -> str:
    def cases() -> Iterator[tuple[str, list[str]]]:
        yield "1:*", []
        yield "::-*", [option.flag for option in COMMON] + ["--help", "--version"]
        for command in COMMANDS.values():
            flags = [flag for option in _options(command) for flag in option.spellings]
            yield f":{shlex.quote(command.name)}:-*", flags
        for name, words in _operand_words().items():
            # With nothing typed, the shell's own file names are the better offer than `last` alone.
            yield f":{shlex.quote(name)}:{'la' * ('last' in words)}*", list(words)

    lines = [f"    {pattern}) offered={shlex.quote(' '.join(words))} ;;\n" for pattern, words in cases()]
    return f"{_SH_FIND_COMMAND}  case $skip:$command:$current in\n{''.join(lines)}  esac"


def _fish() -> str:
    def line(command: str, *arguments: str) -> str:
        return shlex.join(["complete", "-c", "cowfs", "-n", f"__cowfs_command_is {command}", *arguments])

    lines = [
        line(name, *["-f"] * (word != "last"), "-a", word, "-d", summary)
        for name, words in _operand_words().items()
        for word, summary in words.items()
    ]
    for command in (Command("", "", ""), *COMMANDS.values()):
        for option in _options(command):
            for flag in option.spellings:
                spelling = ["-l", flag[2:]] if flag.startswith("--") else ["-s", flag[1:]]
                lines.append(
                    line(command.name, *spelling, *["-r"] * bool(option.metavar), "-d", option.summary)
                )
    return _FISH + "\n".join(lines) + "\n"
