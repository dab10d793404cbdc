"""The `usage` method: how far back the history goes, what fills the store, and what expires next."""

import os
from collections import Counter, defaultdict
from itertools import islice

from cowfs.capture.turns.open_turns import turn_ref
from cowfs.errors import CowfsError
from cowfs.history import points
from cowfs.protocol import api, params
from cowfs.retention.eviction import Ranking, Tier
from cowfs.retention.inventory import FileVersion, Inventory
from cowfs.store.records import Turn
from cowfs.workspace.workspace import Peer, Workspace

_LONGEST_WAIT_SECONDS = 3
_ORIGINALS_LISTED = 5
_KINDS: dict[Tier, api.UsageKind] = {
    Tier.REBUILDABLE: "rebuildable",
    Tier.LARGE: "large_versions",
    Tier.CHECKPOINT: "checkpoints",
    Tier.NEWEST: "newest",
    Tier.ORIGINAL: "originals",
}


class Usage(params.Params):
    max_records: int | None = None  # for a caller that would rather have no answer than a slow one


def usage(workspace: Workspace, peer: Peer, given: Usage) -> api.Usage:
    """Reads every record of the store, which is why `status` does not include these figures."""
    if not workspace.history_lock.acquire(timeout=_LONGEST_WAIT_SECONDS):
        raise CowfsError(
            "busy", "a restore or a long query is using the history", "ask again once it has ended"
        )
    try:
        with workspace.reading() as reader:
            reader.was_large = True  # So the daemon gives the memory back afterwards.
            most = given.max_records
            if most is not None and next(islice(reader.store.encoded_changes(), max(0, most), None), None):
                message = f"the history has more than {most:,} records, so adding it up takes a while"
                raise CowfsError("too_large", message, "`cowfs status --usage` does it")
            inventory = Inventory.of_everything(reader)
            ranking = Ranking(inventory, workspace.retention.limits(reader, inventory))
            kept = [turn for turn in inventory.turns.values() if turn.id > 0 and not turn.expired]
            unbroken_from = points.oldest_point(reader.store, reader.horizon)
            originals = _originals(ranking)
            return {
                "oldest": _oldest(kept),
                "unbroken_since": _oldest([turn for turn in kept if turn.point >= unbroken_from]),
                "bytes": _bytes_by_kind(ranking, workspace.store.used()),
                "expiring_next": sorted(originals, key=lambda each: each["kept_until"])[:_ORIGINALS_LISTED],
                "largest": sorted(originals, key=lambda each: -each["size"])[:_ORIGINALS_LISTED],
            }
    finally:
        workspace.history_lock.release()


def _oldest(turns: list[Turn]) -> api.Moment | None:
    turn = min(turns, key=lambda turn: turn.point, default=None)
    return None if turn is None else {"ref": turn_ref(turn.id), "time": turn.started}


def _bytes_by_kind(ranking: Ranking, used: int) -> dict[api.UsageKind, int]:
    sizes: Counter[api.UsageKind] = Counter()
    for (tier, _), size in ranking.content_bytes().items():
        sizes[_KINDS.get(tier, "other_versions")] += size
    sizes["records"] = max(0, used - sizes.total())
    return {kind: size for kind, size in sizes.most_common() if size}


def _originals(ranking: Ranking) -> list[api.KeptOriginals]:
    """One entry for what each turn or restore destroyed under each top-level name."""
    groups: defaultdict[tuple[int, bytes], list[tuple[bytes, FileVersion]]] = defaultdict(list)
    for version in ranking.protected_originals:
        path = ranking.inventory.path(version)
        inside = path.lstrip(b"./") if path.startswith(b"../") else path  # A further root begins with `..`.
        top = path[: len(path) - len(inside)] + inside.partition(b"/")[0]
        groups[version.step[0], top].append((path, version))
    return [
        {
            "path": os.fsdecode(os.path.commonpath([path for path, _ in members])),
            "ref": turn_ref(turn),
            "files": len({path for path, _ in members}),
            "size": sum({path: version.size for path, version in members}.values()),
            "kept_until": ranking.protected_until(members[0][1]),
        }
        for (turn, _), members in groups.items()
    ]
