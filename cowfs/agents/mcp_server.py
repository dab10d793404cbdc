"""`cowfs mcp`: the model's tools, served over standard input and output."""

import json
import os
import sys
from typing import Any

from cowfs import __version__
from cowfs.agents import bisect_tool, tools, wording
from cowfs.client import Client
from cowfs.errors import CowfsError
from cowfs.locate import current_directory

MISSING_EXTRA = "in the cowfs clone, run `pip install '.[mcp]'` with the Python that has cowfs"


def main(directory: str, session: str | None, tool: str | None) -> int:
    """Serves until standard input ends. With `tool`, answers one call of it instead, without MCP."""
    workspace = directory
    if directory == current_directory():
        workspace = os.environ.get("CLAUDE_PROJECT_DIR") or directory
    # A current directory inside the mount would keep it busy, and would be covered by a later mount.
    os.chdir("/")
    if tool:
        print(json.dumps(_answer(directory, tool, json.load(sys.stdin), session)))
    else:
        _serve(workspace, session)
    return 0


def _answer(workspace: str, name: str, arguments: dict[str, Any], session: str | None) -> tools.Answer:
    try:
        with Client(workspace) as client:
            if name == "bisect":
                return bisect_tool.run(client, arguments)
            answer: tools.Answer = client.call(
                "tool", {"name": name, "arguments": arguments, "session": session}
            )
            return answer
    except CowfsError as error:
        return {"text": wording.error(error), "is_error": True}


def _serve(workspace: str, session: str | None) -> None:
    try:
        import anyio
        from mcp import types
        from mcp.server.lowlevel import Server
        from mcp.server.stdio import stdio_server
    except ImportError as error:
        raise CowfsError(
            "unavailable", f"`cowfs mcp` needs the extra `mcp`: {error}", MISSING_EXTRA
        ) from None

    catalogue = tools.catalogue()

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[types.Tool.model_validate(tool) for tool in catalogue["tools"]])

    async def call_tool(context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        # Only Codex names its session. For the others the daemon goes by this process's ancestry.
        named = dict(params.meta or {}).get("sessionId")
        caller = session or (named if isinstance(named, str) else None)
        answer = await anyio.to_thread.run_sync(
            _answer, workspace, params.name, params.arguments or {}, caller
        )
        content = types.TextContent(type="text", text=answer["text"])
        return types.CallToolResult(content=[content], is_error=answer["is_error"])

    server = Server(
        "cowfs",
        version=__version__,
        instructions=catalogue["instructions"],
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )

    async def serve() -> None:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    anyio.run(serve)
