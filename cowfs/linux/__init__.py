"""Kernel interfaces that the standard library lacks."""
