"""Reads and writes git's file formats. Git itself is never run, so no hook or filter can run either."""
