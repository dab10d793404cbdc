"""For the help and the completions: the commands that `cowfs.cli` hands over before click is imported."""

from cowfs.cli import delegate
from cowfs.cli.decorator import command

install = command("install", "HARNESS", "make an agent harness mark its turns")(delegate)
uninstall = command("uninstall", "HARNESS", "remove what `install` added")(delegate)
hook = command("hook", "", "handle one event of a harness")(delegate)
mcp = command("mcp", "", "serve the MCP tools on standard input and output")(delegate)
ui = command("ui", "", "open the history in a browser")(delegate)
