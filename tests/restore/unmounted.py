"""A workspace with no mount and no daemon: changes go straight to the editor."""

import contextlib
import os
import stat

from cowfs.capture.deferred import run_with_lock
from cowfs.daemon import opening
from cowfs.history.refs import whole
from cowfs.restore.plan import RestoreOptions
from cowfs.restore.planning.planner import make_plan
from cowfs.restore.units.unit import Surroundings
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

    def turn(self, changes):
        """By path: bytes to write there, None to remove it, or a path to move it to."""
        open_turns, lock = self.workspace.open_turns, self.workspace.lock
        with lock:
            turn = open_turns.begin("marked", "", "session", os.geteuid())
            step = open_turns.begin_step(turn)
        for path, what in changes.items():
            run_with_lock(lock, lambda: self._change(step, path, what))  # noqa: B023
        with lock:
            open_turns.end(turn)
            self.workspace.flush()
        return turn.record.id

    def plan(self, turn, *paths, **options):
        """To undo that turn. `effects` says what it does to each path."""
        paths = [os.fsencode(path) for path in paths]
        with self.workspace.reading() as reader:
            changes = reader.changes(whole(reader.store, reader.store.turn(turn)).steps)
            kept = list(reader.store.changes(changes[-1].seq + 1, reader.horizon))
            everything = reader.net(changes)
            plan = make_plan(
                reader,
                self.workspace.policy,
                RestoreOptions(**options),
                everything,
                reader.within(everything, paths),
                lambda: kept,
                Surroundings(changes, paths),
            )
            plan.effects = {os.fsdecode(action.path): action.kind for action in plan.actions}
        return plan
