"""Invalidates the kernel's cache, and notifies file watchers, after changes that bypassed the mount."""
