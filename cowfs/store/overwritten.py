"""The original blocks of held files that programs have written to since they deleted them.

A deleted file may still be open, as a log is. Before the first such write, `held/N` gets a directory
`held/N.overwritten`, which says that its size and mtime are no longer those of the pre-image. Each block of
the pre-image that a write is about to destroy is first copied there, to a file named after its number.
An append destroys none.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from cowfs.store.journal import sync_path

SUFFIX = ".overwritten"


class OverwrittenBlocks:
    """The `N.overwritten` directories. `HeldFiles` calls this under its own lock."""

    def __init__(self, held_directory: str) -> None:
        self._held_directory = held_directory
        self.blocks: dict[int, set[int]] = {}  # by the seq of the held file

    def _directory(self, seq: int) -> str:
        return f"{self._held_directory}/{seq}{SUFFIX}"

    def load(self, seq: int) -> None:
        self.blocks[seq] = {int(name) for name in os.listdir(self._directory(seq)) if name.isdecimal()}

    def save(self, seq: int, blocks: Iterable[tuple[int, bytes]]) -> None:
        """Saves and syncs blocks.

        Without the sync, a power cut could keep the program's write and lose the original block.
        """
        directory = self._directory(seq)
        os.makedirs(directory, 0o700, exist_ok=True)
        saved = []
        for number, data in blocks:
            with open(
                os.open(f"{directory}/new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb"
            ) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.rename(f"{directory}/new", f"{directory}/{number}")
            saved.append(number)
        sync_path(directory)
        sync_path(self._held_directory)
        self.blocks[seq] = {*self.blocks.get(seq, ()), *saved}

    def read(self, seq: int, number: int) -> bytes:
        return Path(self._directory(seq), str(number)).read_bytes()

    def remove(self, seq: int) -> None:
        if self.blocks.pop(seq, None) is not None:
            shutil.rmtree(self._directory(seq), ignore_errors=True)
