"""Finds which processes have files open, mapped or locked.

`holders` reads /proc. `probes` opens the files through the mount, which also reveals processes that /proc
hides. `underneath` finds the processes that use the real files and so bypass the mount.
"""
