"""Writes saved contents into a file. A restore uses this both for single files and for batches."""

from collections.abc import Callable, Iterable

from cowfs.store.records import BLOCK

# Takes data and an offset, like os.pwrite, and returns how many bytes it wrote.
Write = Callable[[bytes, int], int]

_PAGE = 4096
_ZEROS = bytes(_PAGE)


def fill_new_file(
    write: Write,
    truncate: Callable[[int], object],
    blocks: Iterable[tuple[int, bytes]],
    size: int,
    sparse: bool,
) -> None:
    """Writes numbered blocks, in ascending order, into an empty file. Blocks that are not given are holes."""
    end = 0
    for number, data in blocks:
        end = write_at(write, number * BLOCK, data, sparse) or end
    if end != size:
        truncate(size)


def write_at(write: Write, offset: int, data: bytes, skip_zeros: bool) -> int:
    """Writes `data`, without its pages of zeros if `skip_zeros`. Returns where the last write ended, or 0."""
    if skip_zeros:
        pages = range(0, len(data), _PAGE)
        filled = [at for at in pages if not _ZEROS.startswith(data[at : at + _PAGE])]
        if len(filled) < len(pages):
            ends = (write_at(write, offset + at, data[at : at + _PAGE], False) for at in filled)
            return max(ends, default=0)
    while data:
        count = write(data, offset)
        offset, data = offset + count, data[count:]
    return offset
