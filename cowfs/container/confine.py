"""The command's view of the filesystem: no store, and no way to the workspace but through cowfs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from cowfs.container import kernel
from cowfs.container.aliases import Alias


@dataclass(frozen=True)
class View:
    workspace: str
    redirected: Sequence[Alias]
    hidden: Sequence[str]
    read_only: str

    def enter(self) -> None:
        # Private, so that an unmount elsewhere leaves a dead mount here and never bares the directory.
        # Should the command make a user namespace, the kernel locks these mounts in place there.
        kernel.enter_private_mount_namespace()
        for alias in self.redirected:
            if not os.statvfs(alias.path).f_flag & os.ST_RDONLY:
                kernel.mount(alias.original, alias.path, kernel.MS_BIND)
        for path in self.hidden:
            if os.path.isdir(path):
                kernel.mount("tmpfs", path, kernel.MS_RDONLY, "tmpfs", "mode=0")
            elif os.path.exists(path):
                kernel.mount(os.devnull, path, kernel.MS_BIND)
        kernel.mount(self.read_only, self.read_only, kernel.MS_BIND)
        # These have the same values as mount flags, and a user namespace may not clear them.
        kept = os.statvfs(self.read_only).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        kernel.mount("none", self.read_only, kernel.MS_REMOUNT | kernel.MS_BIND | kernel.MS_RDONLY | kept)
        os.chdir(self.workspace)
