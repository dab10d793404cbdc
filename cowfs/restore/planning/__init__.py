"""Decides what a restore will do, starting in planner.py. Nothing here changes a file."""
