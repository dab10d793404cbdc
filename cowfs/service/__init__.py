"""The one service behind every front end."""
