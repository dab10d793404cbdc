"""Works out which files to write so that some refs change and all the others keep their values."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from cowfs.git import reftable
from cowfs.git.layout import log_path, split_worktree
from cowfs.git.refs import PACKED, PACKED_RECORD, TABLES, Refs, Stack, is_id
from cowfs.git.reftable import ReflogEntry

Writes = dict[bytes, bytes | None]  # by path; None removes the file
_PACKED_HEADER = b"# pack-refs with: peeled fully-peeled sorted \n"


@dataclass
class Update:
    """The changes to make to refs and their logs. A value of None deletes the ref."""

    values: dict[bytes, bytes | None] = field(default_factory=dict)
    logs: dict[bytes, list[ReflogEntry]] = field(default_factory=dict)  # each replaces the whole log
    peeled: dict[bytes, bytes] = field(default_factory=dict)  # the object that each annotated tag points to


def writes_for(refs: Refs, update: Update, can_write: Callable[[bytes], bool]) -> Writes:
    """The file contents that carry out `update`.

    If a ref's loose file cannot be written because its directory is gone, the ref goes into `packed-refs`.
    """
    if refs.has_lost_its_reftables and (update.values or update.logs):
        raise ValueError("git would not read loose or packed refs in this repository")
    by_worktree: defaultdict[bytes, Update] = defaultdict(Update)
    for ref, value in update.values.items():
        by_worktree[split_worktree(ref)[0]].values[ref] = value
    for ref, log in update.logs.items():
        by_worktree[split_worktree(ref)[0]].logs[ref] = log
    writes: Writes = {}
    for worktree, part in by_worktree.items():
        part.peeled = update.peeled
        if stack := refs.stack(worktree):
            writes |= _add_table(stack, worktree, part)
        else:
            writes |= _write_files(refs, part, can_write)
    return writes


def _write_files(refs: Refs, update: Update, can_write: Callable[[bytes], bool]) -> Writes:
    writes: Writes = {}
    to_pack: dict[bytes, bytes | None] = {}
    for ref, value in update.values.items():
        if value is None:
            writes[ref] = None
            if ref in (refs.packed or ()):
                to_pack[ref] = None
        elif can_write(ref):
            writes[ref] = value + b"\n"
        elif is_id(value) and ref.startswith(b"refs/"):
            to_pack[ref] = value
    for ref, log in update.logs.items():
        if not log or can_write(log_path(ref)):
            writes[log_path(ref)] = b"".join(b"%b %b %b\n" % entry for entry in log) or None
    if to_pack:
        writes[PACKED] = _repacked(refs.files.read(PACKED) or _PACKED_HEADER, to_pack, update.peeled)
    return writes


def _repacked(packed: bytes, values: dict[bytes, bytes | None], peeled: dict[bytes, bytes]) -> bytes:
    """The contents of `packed-refs` with `values` applied."""
    records = {match[2]: match[0] for match in PACKED_RECORD.finditer(packed) if match[2] not in values}
    for ref, value in values.items():
        if value:
            records[ref] = b"%b %b\n" % (value, ref) + (b"^%b\n" % peeled[ref] if ref in peeled else b"")
    header = packed.partition(b"\n")[0] + b"\n" if packed.startswith(b"# pack-refs") else b""
    return header + b"".join(records[ref] for ref in sorted(records))


def _add_table(stack: Stack, worktree: bytes, update: Update) -> Writes:
    """Appends one reftable that overrides the earlier tables, as git does for a transaction."""
    first = max((table.last_update for table in stack.tables), default=0) + 1
    last = first + max([1, *map(len, update.logs.values())]) - 1
    logs: reftable.Logs = {}
    for ref, entries in update.logs.items():
        name = ref.removeprefix(worktree)
        logs[name] = {**dict.fromkeys(stack.log(name)), **dict(enumerate(entries, first))}
    values = {ref.removeprefix(worktree): value for ref, value in update.values.items()}
    ids = [value for value in values.values() if value and is_id(value)]
    id_size = stack.tables[-1].id_size if stack.tables else len(ids[0]) // 2 if ids else 20
    table = reftable.write(values, update.peeled, logs, (first, last), id_size)
    # Git picks the suffix at random. We use a hash, so that planning twice gives the same plan.
    name = b"0x%012x-0x%012x-%b.ref" % (first, last, hashlib.sha256(table).hexdigest()[:8].encode())
    return {
        worktree + b"reftable/" + name: table,
        worktree + TABLES: b"".join(each + b"\n" for each in (*stack.names, name)),
    }
