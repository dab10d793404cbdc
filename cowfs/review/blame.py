"""The methods `blame` and `versions`, which describe the past of one file."""

import os
from itertools import count, islice
from stat import S_IFDIR, S_IFLNK, S_IFREG
from typing import cast

from cowfs.capture.turns.open_turns import step_ref
from cowfs.errors import CowfsError
from cowfs.history import blame as blaming
from cowfs.history.lineage import Revision, last_seen, revisions
from cowfs.history.reader import Reader
from cowfs.history.secret_files import SecretFiles
from cowfs.protocol import api, params
from cowfs.protocol.past_results import OLDER_THAN_THE_HISTORY
from cowfs.review import describe, targets
from cowfs.store.chunks import Unavailable
from cowfs.store.records import StepId
from cowfs.text.hunks import lines_of
from cowfs.workspace.workspace import Peer, Workspace

_WHY = {"oldest": OLDER_THAN_THE_HISTORY, "unrecorded": "changed while nothing was recording"}
_NOBODY: api.Author = {"ref": None, "label": "", "session": "", "time": None}


def _author(reader: Reader, step_id: StepId | None) -> api.Author:
    step = reader.store.step(step_id) if step_id else None
    turn = step and reader.store.turn(step.id[0])
    if not step or not turn:
        return _NOBODY
    return {
        "ref": step_ref(step.id),
        "label": step.label or turn.label,
        "session": turn.session,
        "time": step.started,
    }


def _one_path(workspace: Workspace, method: str, given: params.OfFile) -> bytes:
    workspace.require_alive()
    named = [given.path] if given.path else given.paths
    if len(named) != 1:
        raise CowfsError("usage", f"{method} needs one path", "name one file")
    workspace.kernel.barrier()
    return workspace.paths(named)[0]


def _path_of(reader: Reader, revision: Revision) -> str:
    return os.fsdecode(reader.chains.path(revision.place, revision.point))


def _described(reader: Reader, origin: blaming.LineOrigin) -> dict[str, object]:
    revision, doubt = origin
    found = {**_author(reader, None if doubt else revision.step), "path": _path_of(reader, revision)}
    why = f"a version of it cannot be read: {doubt}" if doubt else _WHY.get(revision.kind)
    return {**found, "why": why} if why else found


def blame(workspace: Workspace, peer: Peer, given: params.Blame) -> api.Blame:
    path = _one_path(workspace, "blame", given)
    name = os.fsdecode(path) or "."
    with workspace.reading() as reader:
        point = reader.horizon
        if given.ref is not None:
            point = targets.resolve(reader, peer, given.ref).point(reader, given.after)
        found = revisions(reader, path, point)
        newest = next(found, None) if path else None
        secrecy = SecretFiles(reader, workspace.policy.is_secret)
        if not given.secrets and secrecy.covers(path, newest and newest.version):
            message = f"{name} is not shown: its name looks secret, or once did"
            raise CowfsError("secret", message, "--secrets shows it")
        text = _text_of(reader, newest, name, given)
        assert newest is not None
        read = count(1)
        origins = blaming.origins(reader.versions, text, newest, found, lambda: peer.progress(next(read), 0))

        distinct = {id(origin): origin for origin in origins}
        described = {key: _described(reader, origin) for key, origin in distinct.items()}
        lines = describe.page(list(zip(lines_of(text), origins, strict=True)), given)
        return {
            "path": name,
            "total": len(origins),
            "lines": [
                cast(
                    api.BlamedLine,
                    {
                        "number": number,
                        "text": os.fsdecode(line.removesuffix(b"\n")),
                        **described[id(origin)],
                    },
                )
                for number, (line, origin) in enumerate(lines, given.offset + 1)
            ],
        }


def _text_of(reader: Reader, revision: Revision | None, name: str, given: params.Blame) -> bytes:
    version = revision and revision.version
    listed = "`cowfs log PATH` lists the turns that changed it"
    if name == "." or (version and version.kind == S_IFDIR):
        raise CowfsError("no_such_path", f"{name} is a directory", f"name a file in it; {listed}")
    if version is None:
        when = "does not exist" if given.ref is None else f"did not exist at {given.ref}"
        raise CowfsError("no_such_path", f"{name} {when}", f"{listed}, and `--at REF` blames it as it was")
    if version.kind not in (S_IFREG, S_IFLNK):
        raise CowfsError("no_such_path", f"{name} is not a regular file", listed)
    if version.meta.size > blaming.LARGEST:
        raise CowfsError("too_large", f"{name} is larger than {blaming.LARGEST >> 20} MiB", listed)
    try:
        text = reader.versions.read(version)
    except Unavailable as reason:
        raise CowfsError("unavailable", f"cannot read {name}: {reason}", listed) from None
    if b"\0" in text:
        raise CowfsError("binary", f"{name} is binary, so it has no lines", listed)
    return text


def versions(workspace: Workspace, peer: Peer, given: params.Versions) -> api.Versions:
    path = _one_path(workspace, "versions", given)
    with workspace.reading() as reader:
        end = None if given.limit is None else given.offset + given.limit + 1
        point = reader.horizon
        if path and given.ref is not None:
            then = targets.resolve(reader, peer, given.ref).point(reader, given.after)
            path, point = last_seen(reader, path, then)
        found = list(islice(revisions(reader, path, point, reach=point), end)) if path else []
        if not found:
            name = os.fsdecode(path) or "."
            raise CowfsError("no_such_path", f"history knows no file {name}", "`cowfs log` lists the turns")
        listed: list[api.FileVersion] = []
        for newer, revision in zip([None, *found], found, strict=False):
            entry: api.FileVersion = {
                **_author(reader, revision.step),
                "after": True,
                "path": _path_of(reader, revision),
                "kind": revision.kind,
                "size": revision.version.meta.size if revision.version else None,
            }
            if revision.step is None and newer and newer.step:
                entry["ref"], entry["after"] = step_ref(newer.step), False
            # The step may also have moved a directory above the file, and `cat` takes the path at its edge.
            step_id = revision.step or (newer.step if newer else None)
            if revision.version and step_id and (step := reader.store.step(step_id)):
                edge = max(revision.point, step.last + 1) if entry["after"] else step.point
                entry["path"] = _path_of(reader, revision._replace(point=edge))
            listed.append(entry)
        page = list(describe.page(listed, given))
        secrecy = SecretFiles(reader, workspace.policy.is_secret)
        return {
            "path": os.fsdecode(path),
            "secret": any(secrecy.covers(path, revision.version) for revision in found),
            "versions": page,
            "more": given.offset + len(page) < len(found),
        }
