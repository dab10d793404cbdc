"""The command's view of the filesystem: no store, and no way to the workspace but through cowfs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from cowfs.container import kernel
from cowfs.container.aliases import Alias
from cowfs.linux import binds, namespaces
from cowfs.locate import is_within
from cowfs.protocol import api


@dataclass(frozen=True)
class ConfinedView:
    """The mounts that are made in the command's own mount namespace before it starts."""

    workspace: str
    redirected: Sequence[Alias]
    hidden: Sequence[str]
    read_only: str
    further: api.Roots | None = None

    def enter(self) -> None:
        # In a private namespace, an unmount elsewhere leaves a dead mount and never exposes the directory.
        # Should the command make a user namespace, the kernel locks these mounts in place there.
        kernel.enter_private_mount_namespace()
        if self.further:
            device = os.stat(self.workspace).st_dev
            for root in self.further["roots"]:
                if not binds.is_shown(path := root["path"], device):
                    kept = [each for each in self.further["kept"] if is_within(each, path)]
                    read_only = [each for each in self.further["read_only"] if is_within(each, path)]
                    binds.show({path: root["source"]}, kept, read_only)
        for alias in self.redirected:
            if not os.statvfs(alias.path).f_flag & os.ST_RDONLY:
                namespaces.mount(alias.original, alias.path, namespaces.MS_BIND)
        for path in self.hidden:
            if os.path.isdir(path):
                namespaces.mount("tmpfs", path, namespaces.MS_RDONLY, "tmpfs", "mode=0")
            elif os.path.exists(path):
                namespaces.mount(os.devnull, path, namespaces.MS_BIND)
        namespaces.mount(self.read_only, self.read_only, namespaces.MS_BIND)
        binds.make_read_only(self.read_only)
        os.chdir(self.workspace)
