"""Plans the restore of a git repository ref by ref.

Start with `repository`, which calls the other modules.
"""
