"""A workspace served in this process, with no mount, for tests that need thousands of histories."""

import contextlib
import errno
import os
import random
import stat
import tempfile
from pathlib import Path

from restore.model.operations import RENAME_EXCHANGE, data

from cowfs import Client
from cowfs.capture.deferred import run_with_lock
from cowfs.daemon import opening
from cowfs.rpc.dispatch import Dispatcher
from cowfs.settings import Settings
from cowfs.workspace.workspace import Peer


class DirectClient(Client):
    def __init__(self, workspace):
        super().__init__(workspace.path)
        self._service = Dispatcher(workspace, {})

    def call(self, method, params=None, on_progress=None):
        given = {name: value for name, value in (params or {}).items() if value is not None}
        return self._service.call(Peer(os.getpid(), os.geteuid()), method, given)


@contextlib.contextmanager
def scratch_directory():
    """In memory where that can be, since a store syncs its files."""
    with tempfile.TemporaryDirectory(
        prefix="cowfs-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    ) as name:
        (path := Path(name) / "workspace").mkdir()
        yield path


@contextlib.contextmanager
def served(path, **settings):
    store = str(path.with_name("store"))
    workspace = opening.open_workspace(
        str(path), opening.open_directory(str(path)), store, Settings(**settings), lambda: None
    )
    try:
        yield DirectClient(workspace), Editing(workspace.recorder)
    finally:
        opening.close_workspace(workspace)


class Editing:
    """The functions of `behaviour.operations`, as the calls to the editor that a mount would make of them."""

    def __init__(self, recorder):
        self._recorder = recorder
        self._tree = recorder.tree

    def perform(self, function, arguments):
        with contextlib.suppress(OSError):
            getattr(self, function.__name__)(*arguments)

    def _edit(self, method, *arguments, **options):
        """A string stands for its node, and a string in a list for its directory and name."""

        def edit():
            resolved = [part for each in arguments for part in self._resolve(each)]
            step = self._recorder.sessions.step_for(os.getpid(), os.geteuid(), self._tree.root)
            return getattr(self._recorder.editor, method)(step, *resolved, **options)

        return run_with_lock(self._recorder.lock, edit)

    def _resolve(self, argument):
        if isinstance(argument, list):
            directory, _, name = argument[0].rpartition("/")
            return [*self._resolve(directory), os.fsencode(name)]
        if not isinstance(argument, str):
            return [argument]
        node = self._tree.root
        for name in filter(None, argument.split("/")):
            node = self._tree.lookup(node, os.fsencode(name))[0]
        return [node]

    def _real(self, path):
        return Path(self._recorder.path, path)

    def write(self, path, size, seed):
        if not os.path.lexists(self._real(path)):
            self._edit("make", [path], stat.S_IFREG | 0o644)
        else:
            self.truncate(path, 0)
        self.overwrite(path, 0, size, seed)

    def overwrite(self, path, offset, size, seed):
        if size:
            self._edit("write", path, offset, data(size, seed))

    def append(self, path, size, seed):
        self.overwrite(path, self._real(path).stat().st_size, size, seed)

    def write_mapped(self, path, seed):
        if size := self._real(path).stat().st_size:
            self._edit("write", path, seed * 7919 % size, random.Random(seed).randbytes(1))

    def truncate(self, path, size):
        self._edit("set_attributes", path, size=size)

    def save(self, path, size, seed):
        self.write(temporary := str(Path(path).with_name("temporary")), size, seed)
        self.rename(temporary, path)

    def mkdir(self, path):
        self._edit("make", [path], stat.S_IFDIR | 0o755)

    def mkfifo(self, path):
        self._edit("make", [path], stat.S_IFIFO | 0o644)

    def symlink(self, path, seed):
        self._edit("make", [path], stat.S_IFLNK | 0o777, target=b"nowhere%d" % (seed % 3))

    def rename(self, path, new, flags=0):
        if path.startswith(new + "/") or new.startswith(path + "/"):
            raise OSError(errno.EINVAL, "the kernel refuses this itself")
        self._edit("rename", [path], [new], flags)

    def exchange(self, path, other):
        self.rename(path, other, RENAME_EXCHANGE)

    def link(self, path, new):
        self._edit("link", path, [new])

    def link_over(self, path, other):
        self.link(path, temporary := str(Path(other).with_name("temporary")))
        self.rename(temporary, other)

    def remove(self, path):
        is_directory = stat.S_ISDIR(self._real(path).lstat().st_mode)
        for name in os.listdir(self._real(path)) if is_directory else ():
            self.remove(f"{path}/{name}")
        self._edit("remove", [path], is_directory)

    def change_type(self, path, seed):
        self.remove(path)
        [self.mkdir, lambda path: self.write(path, 9, seed), lambda path: self.symlink(path, seed)][seed % 3](
            path
        )

    def chown(self, path, seed):
        self._edit("set_attributes", path, uid=seed % 3 if os.getuid() == 0 else -1)

    def chmod(self, path, seed):
        self._edit("set_attributes", path, mode=[0o755, 0o700, 0o750][seed % 3])

    def set_xattr(self, path, seed):
        self._edit("set_xattr", path, b"user.k", b"%d" % seed if seed % 3 else None)
