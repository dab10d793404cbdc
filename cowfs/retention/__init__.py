"""Keeps the store within its quota, and erases saved contents on request."""
