"""Decides what a restore will do. Nothing here changes a file."""
