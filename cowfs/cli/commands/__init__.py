"""The commands. Each module holds one, or a few that belong together, and imports no other command module."""
