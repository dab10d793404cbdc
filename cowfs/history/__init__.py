"""Reads the recorded history, and never writes to it.

Start with `reader.Reader`, which every query uses. A "seq" is the sequence number of a change, and a "point"
is a position in that sequence: the state at a point includes every change with a lower seq. An "oid" is the
id of a file or directory, and a "place" is a directory's oid together with a name in it.
"""
