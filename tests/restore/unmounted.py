"""A workspace with no mount and no daemon: changes go straight to the editor."""

import contextlib
import os
import stat

from cowfs.capture.deferred import run_with_lock
from cowfs.daemon import opening
from cowfs.history.refs import whole
from cowfs.restore import transaction
from cowfs.restore.plan import RestoreOptions
from cowfs.restore.planning.planner import make_plan
from cowfs.restore.scopes import Request, scope_of
from cowfs.settings import Settings


class Unmounted:
    def __init__(self, root, files):
        self.path = root / "workspace"
        self.path.mkdir()
        for name, data in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data)
            os.utime(self.path / name, (1, 1))
        fd = opening.open_directory(str(self.path))
        self.workspace = opening.open_workspace(
            str(self.path), fd, str(root / "store"), Settings(), lambda: None
        )
        self._tree, self._editor = self.workspace.recorder.tree, self.workspace.recorder.editor

    def close(self):
        opening.close_workspace(self.workspace)

    def _place(self, step, path):
        *above, name = os.fsencode(path).split(b"/")
        node = self._tree.root
        for each in above:
            try:
                node = self._tree.lookup(node, each)[0]
            except FileNotFoundError:
                node = self._editor.make(step, node, each, stat.S_IFDIR | 0o755)[0]
        return node, name

    def _change(self, step, path, what):
        parent, name = self._place(step, path)
        if what is None:
            self._editor.remove(step, parent, name, (self.path / path).is_dir())
        elif isinstance(what, str):
            self._editor.rename(step, parent, name, *self._place(step, what))
        else:
            with contextlib.suppress(FileExistsError):
                self._editor.make(step, parent, name, stat.S_IFREG | 0o644)
            node = self._tree.lookup(parent, name)[0]
            self._editor.set_attributes(step, node, size=0)
            self._editor.write(step, node, 0, what)

    def turn(self, changes, kind="marked"):
        """By path: bytes to write there, None to remove it, or a path to move it to."""
        open_turns, lock = self.workspace.open_turns, self.workspace.lock
        with lock:
            turn = open_turns.begin(kind, "", "session", os.geteuid())
            step = open_turns.begin_step(turn)
        for path, what in changes.items():
            run_with_lock(lock, lambda: self._change(step, path, what))  # noqa: B023
        with lock:
            open_turns.end(turn)
            self.workspace.flush()
        return turn.record.id

    def _plan(self, reader, turn, paths, options):
        work = whole(reader.store, reader.store.turn(turn))
        request = Request("undo", "", [work], [os.fsencode(path) for path in paths])
        scope = scope_of(reader, request)
        return make_plan(self.workspace, reader, RestoreOptions(**options), request, scope)

    def plan(self, turn, *paths, **options):
        """The plan for undoing that turn."""
        with self.workspace.reading() as reader:
            return self._plan(reader, turn, paths, options)

    def apply(self, turn, meanwhile=lambda plan: None, **options):
        """Plans the undo of that turn, calls `meanwhile`, and applies the plan. Returns plan and applier."""
        workspace = self.workspace
        with workspace.reading() as reader:
            plan = self._plan(reader, turn, (), options)
            meanwhile(plan)
            with workspace.lock:
                restore = workspace.open_turns.begin("undo", "", "session", os.geteuid())
            applier = transaction.apply(
                workspace, reader, restore, plan, [], options.get("keep_times", False), lambda *_: None, []
            )
        transaction.finish(workspace, restore)
        return plan, applier


def effects(plan):
    """What the plan does to each path."""
    return {os.fsdecode(action.path): action.kind for action in plan.actions}
