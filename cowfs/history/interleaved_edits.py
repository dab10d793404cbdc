"""Separates a turn's own edits of a file from those that other writers made in between."""

from stat import S_IFREG

import msgspec

from cowfs.history.net_changes import Delta, OtherEdit
from cowfs.history.versions import Version, Versions
from cowfs.store.chunks import Unavailable

SHARED = "someone else changed it in between, and their changes cannot be set apart"
_LARGEST = 8 << 20


def own_result(delta: Delta, versions: Versions) -> tuple[Version | None, str]:
    """Returns the file as it would be with only the delta's own edits, and an empty string.

    If the edits cannot be separated, returns the file as it really was left, and the reason.
    """
    from cowfs.text.interleaved import own_edits

    old, new = (side.version if side else None for side in (delta.old, delta.new))
    by_time = {_when(other_edit): other_edit for other_edit in delta.other_edits}
    others = [each for _, each in sorted(by_time.items()) if not versions.same(*each)]
    if not others or new is None:
        return new, ""
    stages = [old, *(version for other_edit in others for version in other_edit), new]
    if any(each and (each.kind != S_IFREG or each.meta.size > _LARGEST) for each in stages):
        return new, SHARED
    try:
        texts = [versions.read(each) if each else b"" for each in stages]
    except Unavailable:
        return new, SHARED
    is_only_ours = texts[1:-1:2] == texts[2::2]
    data = texts[-1] if is_only_ours else None if any(b"\0" in text for text in texts) else own_edits(texts)
    if data is None:
        return new, SHARED
    mode = (old or new).meta.mode
    for found, left in zip(stages[::2], stages[1::2], strict=True):
        if left and (found is None or found.meta.mode != left.meta.mode):
            mode = left.meta.mode
    return Version(msgspec.structs.replace(new.meta, size=len(data), mode=mode), data=data), ""


def _when(other_edit: OtherEdit) -> int:
    return next((each.change.seq for each in other_edit if each and each.change), 0)
