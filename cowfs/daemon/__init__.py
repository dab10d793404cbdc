"""The process that serves a mount and its socket, and the ways to start and stop it."""
