"""Turns, steps and sessions, and which of them each change belongs to."""
