"""Replaces a daemon that was killed or restarted, while its mount stays."""
