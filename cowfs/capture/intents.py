"""The descriptions of an operation that the editor passes to the gate, and in which both note its outcome."""

import os

import msgspec

from cowfs.capture.edit_runs import EditRun
from cowfs.errors import CowfsError
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change, Xattrs
from cowfs.tree.nodes import Node

Name = tuple[Node, bytes]
Failure = OSError | Unavailable | CowfsError
EVERYTHING = (0, 2**63)


class Intent(msgspec.Struct, eq=False, gc=False):
    """What an operation is about to do to one object. With no `node`, it makes one."""

    kind: int
    node: Node | None
    info: os.stat_result | None
    destroys: tuple[int, int] | None = None  # a range of bytes
    unlinked: Name | None = None
    linked: Name | None = None
    may_hold: bool = False  # the editor can move the inode into the store, if the gate asks it to
    oid: int = 0  # the object that a restore is bringing back; once admitted, the object
    writes: bool = False  # it changes a file's contents, or sets a directory's mtime
    mode: int | None = None  # the mode that a chmod sets
    target: bytes = b""  # of a new symlink
    returns: Change | None = None  # the deletion whose held inode it moves back

    # Set by the gate when it admits the operation.
    change: Change | None = None
    edit_run: EditRun | None = None
    held_as: int = 0  # the editor must move the inode into the store under this seq

    # Set by the editor, where it knows them. Otherwise the gate fills in `after`.
    after: os.stat_result | None = None
    xattrs: Xattrs | None = None


class Recreation(msgspec.Struct, eq=False, gc=False):
    """A deleted object that a restore puts back, in a batch, into a directory that it has just made."""

    deletion: Change
    path: bytes
    moves_back: bool = False  # the store holds its inode, and the editor will move that
    change: Change | None = None  # set by the gate, unless it refuses
    is_made: bool = False  # set by the editor, once the name exists for good
    failure: Failure | None = None
