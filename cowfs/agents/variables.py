"""Passes the variables that git, pnpm and uv need inside a mount to a harness's shell commands."""

import os

from cowfs import toolchains


def pass_to_harness(workspace: str, directory: str, session: str) -> str:
    """Sets the variables as a session starts.

    If the harness has no way to set them, returns text that tells the model how to.
    """
    remedies = toolchains.remedies(workspace, directory)
    # Claude Code runs this file before each shell command. Codex and Gemini CLI have nothing like it.
    if script := os.environ.get("CLAUDE_ENV_FILE"):
        with open(script, "a", errors="surrogateescape") as file:
            file.writelines(toolchains.as_exports(remedy.variables) for remedy in remedies)
            # This variable lets the daemon attribute a background process even after its parent has exited.
            file.write(toolchains.as_exports({"COWFS_HARNESS_SESSION": session}))
        return ""
    if not (tools := [remedy.tool for remedy in remedies if remedy.is_needed]):
        return ""
    return (
        f"This workspace is a cowfs mount. In it, {' and '.join(tools)} commands fail unless they follow "
        '`eval "$(cowfs env)";` on the same command line, which sets the variables that they need.'
    )
