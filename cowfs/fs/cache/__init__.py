"""Keeps the kernel's cached answers true, and tells file watchers of changes that bypassed the mount."""
