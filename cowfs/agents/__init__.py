"""Hooks, MCP tools and plugins for agent harnesses."""
