"""Undo, redo and restore.

perform.py runs a command: planning/ makes its plan, and applying/ carries it out.
"""
