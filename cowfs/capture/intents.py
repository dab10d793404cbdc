"""What the editor tells the gate before each change."""

import os

from cowfs.tree.nodes import Node

Name = tuple[Node, bytes]


class Intent:
    """What an operation is about to do to one object. With no `node`, it makes one of `kind`."""

    __slots__ = ("destroys", "info", "kind", "linked", "mode", "node", "oid", "unlinked")

    def __init__(
        self,
        node: Node | None,
        info: os.stat_result | None,
        destroys: tuple[int, int] | None = None,
        unlinked: Name | None = None,
        linked: Name | None = None,
        kind: int = 0,
        oid: int = 0,
    ) -> None:
        self.node = node
        self.info = info
        self.destroys = destroys  # a range of bytes
        self.unlinked = unlinked
        self.linked = linked
        self.kind = node.kind if node else kind
        self.mode: int | None = None  # that a chmod gives it
        self.oid = oid  # the object that a restore is bringing back; once admitted, the object
