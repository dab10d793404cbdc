"""The integration with agent harnesses: hooks, MCP tools, plugins, and the text that models are sent."""
