import mmap
import os
import threading
from collections.abc import Callable

from cowfs.capture.editor import Editor
from cowfs.capture.sessions import Sessions
from cowfs.capture.streaks import Streak
from cowfs.fs.nudge import Nudger
from cowfs.fs.watch import Watcher
from cowfs.tree.nodes import Node

class Shortcuts:
    def __init__(
        self,
        device: int,
        request: bytearray | mmap.mmap,
        real_root: int,
        lock: threading.Lock,
        nodes: dict[int, Node],
        new_node: Callable[[int, int, int, Node, bytes], Node],
        open_node: Callable[[Node, int], int],
        start_watching: Callable[[Node], int],
        sorted_batch: Callable[[int, int, int], bytes | None],
        watcher: Watcher,
        nudger: Nudger,
        sessions: Sessions,
        streaks: dict[int, Streak],
        editor: Editor,
        pulse: memoryview,
        fstat: Callable[[int], os.stat_result],
    ) -> None: ...
    def next_declined(self) -> int:
        """Serves until a request needs a handler, leaves that in `request`, and returns its length."""
    def counts(self) -> list[int]:
        """The requests read so far, by opcode."""
