"""Decides for one file whether its change can be taken back, or conflicts with a later change.

A delta has the file as the work found it (`old`) and as the work left it (`new`). If the file is still as it
was left, the action restores `old`. Otherwise it is a conflict, unless `--merge` or `--force` resolves it. A
delta's `other_edits` are changes that others made to the file between two of the work's own.
"""

import os
import re
from stat import S_IFDIR, S_IFREG

import msgspec

from cowfs.capture.policy import Policy
from cowfs.capture.turns.open_turns import turn_ref
from cowfs.errors import CowfsError
from cowfs.history.chains import NOW
from cowfs.history.concurrent_changes import program_of
from cowfs.history.live import LiveEntry
from cowfs.history.net_changes import Delta, Side
from cowfs.history.partial_undos import is_of_hunks
from cowfs.history.reader import Reader
from cowfs.history.versions import OTHER_USER, Version, links_up, same_attributes, same_xattrs
from cowfs.restore.hunks import SomeHunks
from cowfs.restore.plan import Action, Draft, RestoreOptions
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.reasons import Reason
from cowfs.store.records import ROOT, Change, Meta, Place
from cowfs.text.merge import MAX_MERGE_SIZE, merge

_WRITE_BACK_NS = 60 * 10**9
_BACKUP = re.compile(rb"~|\.(bak|backup|orig|old|save|~\d+~)|___jb_old___", re.IGNORECASE)


class ConflictCheck:
    """Turns deltas into actions, and adds the conflicts and failures that it meets to a draft."""

    def __init__(self, reader: Reader, policy: Policy, options: RestoreOptions, plan: Draft) -> None:
        self._reader = reader
        self._live = reader.live
        self._versions = reader.versions
        self._policy = policy
        self._options = options
        self._plan = plan

    def find(self, side: Side) -> tuple[LiveEntry | None, bool]:
        """The file that the change left, followed through later renames, and whether one put it over another
        file.
        """
        change = side.version.change
        assert change is not None
        if change.oid == ROOT:
            root = self._live.tree.root
            return LiveEntry(root, b".", root, os.fstat(root.fd)), False
        trail = self._reader.chains.follow(change.oid, side.place, change.seq + 1)
        if trail.is_alive and not _is_backup_of(side.place, trail.place):
            return self._live.at(trail.place), trail.replaced_a_file
        return self._live.at(side.place) or self._live.at(trail.place), False

    def present(self, entry: LiveEntry) -> Version:
        return Version(self._live.meta(entry.node), node=entry.node)

    def is_as_left(self, left: Version, entry: LiveEntry) -> bool:
        """Whether nobody has changed the file since it was `left`."""
        meta, info = left.meta, entry.info
        if left.kind != S_IFDIR and (meta.ctime, meta.size) == (info.st_ctime_ns, info.st_size):
            return left.kind == entry.node.kind
        # A power cut can lose the last writes to a file, so that it differs from its record. That is no
        # conflict: had anyone edited it since, its ctime would be later.
        cuts = self._reader.store.state.power_cuts
        if info.st_ctime_ns <= meta.ctime and any(abs(cut - meta.ctime) < _WRITE_BACK_NS for cut in cuts):
            return left.kind == entry.node.kind
        return self._versions.same(left, self.present(entry))

    def action_for(self, delta: Delta, force: bool) -> Action | None:
        """The action that takes `delta` back.

        None if nothing needs doing, or if it added a conflict or failure.
        """
        try:
            action = (
                self._for_hunks(delta, force) if isinstance(delta, SomeHunks) else self._decide(delta, force)
            )
            if action:
                self.check_allowed(action)
                if action.current and delta.new:
                    action.is_successor = not self._is_object(action.current, delta.new.version.oid)
            return action
        except (Unavailable, OSError) as error:
            self._plan.failures.append(Problem.from_error(delta.path, error))
        return None

    def _is_object(self, entry: LiveEntry, oid: int) -> bool:
        """Whether `entry` is that object.

        A node that was only just looked up does not have its object id yet.
        """
        if entry.node.oid:
            return entry.node.oid == oid
        own = self._live.locate(oid)
        return own is not None and own.node is entry.node

    def _decide(self, delta: Delta, force: bool) -> Action | None:
        old, new = delta.old, delta.new
        entry, replaced = self.find(new) if new else (None, False)
        if new is None or entry is None:
            if old and not self._lives_on(delta):
                return self._bring_back(delta, force)
            if not old or not new or not (entry := self._name_given_since(old, new)):
                return None
        path = self._live.path(entry.parent, entry.name)
        goal = old.place if old and delta.kind == "renamed" else None
        if new.version.kind == S_IFDIR == entry.node.kind and not (old and self._changes_attributes(delta)):
            if old and old.version.kind != S_IFDIR:
                return self._action(delta, path, entry, goal)
            return Action(path, entry, None, goal) if goal or not old else None
        other_edits_are_empty = all(self._versions.same(*other_edit) for other_edit in delta.other_edits)
        if other_edits_are_empty and self.is_as_left(new.version, entry) and (old or not replaced):
            return self._action(delta, path, entry, goal)
        present = self.present(entry)
        if old and self._versions.same(old.version, present):
            return Action(path, entry, None, goal) if goal else None
        if old and other_edits_are_empty and self._only_lost_hunks(new, present):
            return self._action(delta, path, entry, goal, forced=True)
        merged = self._merged(delta, path, entry, present, goal) if self._options.merge and old else None
        if isinstance(merged, Action):
            self._plan.notes.append(Problem(path, Code.MERGED, "merged with later changes"))
            return merged
        if force:
            return self._action(delta, path, entry, goal, forced=True)
        message = self.explain(new, entry, not other_edits_are_empty)
        if self._options.merge:
            message += f"; it cannot be merged: {merged or 'taking it back would remove the file'}"
        self._plan.conflicts.append(Problem(path, Code.CHANGED_SINCE, message))
        return None

    def _for_hunks(self, delta: SomeHunks, force: bool) -> Action | None:
        """The action that takes back some hunks. Only a later change to the same lines is a conflict."""
        assert delta.new is not None
        entry, _ = self.find(delta.new)
        path = self._live.path(entry.parent, entry.name) if entry else delta.path
        if entry is None or entry.node.kind != S_IFREG or entry.info.st_size > MAX_MERGE_SIZE:
            self._plan.conflicts.append(Problem(path, Code.CHANGED_SINCE, self.explain(delta.new, entry)))
            self._plan.ruled_out += [(path, "merge"), (path, "force")]
            return None
        present = self.present(entry)
        ours = self._versions.read(present)
        data = merge(delta.left, ours, delta.wanted, prefer_theirs=force)
        if data is None and not force:
            reason = f"{self.explain(delta.new, entry)}, in the same lines"
            self._plan.conflicts.append(Problem(path, Code.CHANGED_SINCE, reason))
            self._plan.ruled_out.append((path, "merge"))
            return None
        data = delta.wanted if data is None else data
        if data == ours:
            return None
        target = Version(msgspec.structs.replace(present.meta, size=len(data)), data=data)
        action = Action(path, entry, target, None)
        self._rewrite(action, target, present)
        return action

    def _only_lost_hunks(self, left: Side, present: Version) -> bool:
        """Whether the file differs from how the work left it only because some hunks were taken back."""
        change = left.version.change
        assert change is not None
        later = self._reader.chains.since(change.oid, change.seq + 1)
        if not later or any(each.step[0] > 0 for each in later):
            return False
        known: set[str] = set()  # the undos of its hunks, and the restores that took back only those
        for number in sorted({each.step[0] for each in later}, reverse=True):
            restore = self._reader.store.turn(number)
            if restore is None:
                return False
            of_its_hunks = restore.attempt and is_of_hunks(restore) and change.step in restore.attempt.steps
            if not of_its_hunks and not (restore.targets and known.issuperset(restore.targets)):
                return False
            known.add(turn_ref(number))
        # Each edit run must have found the file as the one before left it, or it was edited underneath.
        states = [left.version.meta]
        for each in later:
            if not each.continues and not links_up(states[-1], each.before):
                return False
            states += [each.after] if each.after else []
        return links_up(states[-1], present.meta)

    def _lives_on(self, delta: Delta) -> bool:
        """Whether a file that was edited in place has lost this name, but still has another hard link.

        It has a delta for each name, and the other one restores it, so the lost name is no conflict.
        """
        old, new = delta.old, delta.new
        if not old or not new or old.place != new.place or old.version.oid != new.version.oid:
            return False
        chains, change = self._reader.chains, new.version.change
        assert change is not None
        others = set(chains.names_at(change.oid, change.seq + 1)) - {new.place}
        return any(
            self._live.at(trail.place)
            for trail in (chains.follow(change.oid, place, change.seq + 1) for place in others)
            if trail.is_alive
        )

    def _name_given_since(self, old: Side, new: Side) -> LiveEntry | None:
        """For a file that has lost all its earlier names: a hard link made since, through which to restore
        it.

        Only the delta of the first of the earlier names gets it, so that the file is restored once.
        """
        chains, first, last = self._reader.chains, old.version.change, new.version.change
        assert first is not None and last is not None
        trails = {
            place: chains.follow(last.oid, place, last.seq + 1)
            for place in chains.names_at(last.oid, last.seq + 1)
        }
        earlier = [place for place in chains.names_at(last.oid, first.seq) if place in trails]
        if new.place != min(earlier, default=None) or any(trails[place].is_alive for place in earlier):
            return None
        kept = {trail.place for trail in trails.values() if trail.is_alive}
        given = sorted(set(chains.names_at(last.oid, NOW)) - kept)
        return next(filter(None, map(self._live.at, given)), None)

    @staticmethod
    def _changes_attributes(delta: Delta) -> bool:
        assert delta.old and delta.new
        old, new = delta.old.version, delta.new.version
        return old.kind == S_IFDIR and (delta.kind == "metadata" or not same_attributes(old.meta, new.meta))

    def _bring_back(self, delta: Delta, force: bool) -> Action | None:
        """The action for a file that no longer exists."""
        old, new = delta.old, delta.new
        assert old is not None
        occupant = self._live.at(old.place) if new or delta.other_edits else None
        if occupant and self._versions.same(old.version, self.present(occupant)):
            return None
        interrupted = not all(self._versions.same(*other_edit) for other_edit in delta.other_edits)
        if (new or interrupted) and not force:
            path = self._reader.present_path(new) if new else delta.path
            self._plan.conflicts.append(
                Problem(path, Code.CHANGED_SINCE, self.explain(new or old, None, interrupted))
            )
            return None
        action = Action(old.path, None, old.version, old.place)
        action.content = self._versions.content(old.version)
        action.fresh_time = delta.rewritten
        return action

    def _action(
        self, delta: Delta, path: bytes, entry: LiveEntry, goal: Place | None, forced: bool = False
    ) -> Action:
        """The action for a file that exists: it is removed, moved, rewritten in place or replaced."""
        old, new = delta.old, delta.new
        assert new is not None
        action = Action(path, entry, old.version if old else None, goal)
        action.empties = forced and entry.node.kind == S_IFDIR and not (old and old.version.kind == S_IFDIR)
        if old is None:
            return action
        target = old.version
        if target.kind == S_IFDIR == entry.node.kind:
            return action
        is_same_object = target.oid == new.version.oid and target.kind == entry.node.kind
        if is_same_object and target.kind != S_IFREG and (forced or delta.rewritten):
            is_same_object = self._versions.same_contents(target, self.present(entry))
        if not is_same_object:
            action.recreates, action.content = True, self._versions.content(target)
            action.fresh_time = delta.rewritten or forced
        elif target.kind == S_IFREG and (delta.rewritten or forced):
            try:
                self._rewrite(action, target, self.present(entry))
            except Unavailable:
                if delta.rewritten:
                    raise
        elif (
            goal
            and not forced
            and same_attributes(target.meta, new.version.meta)
            and target.meta.mtime == new.version.meta.mtime
        ):
            action.target = None
        return action

    def _rewrite(self, action: Action, target: Version, present: Version) -> None:
        content = self._versions.content(target)
        action.blocks = list(self._versions.differing(content, self._versions.content(present)))
        if action.blocks or content.size != present.meta.size:
            action.content, action.fresh_time = content, True

    def _merged(
        self, delta: Delta, path: bytes, entry: LiveEntry, present: Version, goal: Place | None
    ) -> Action | str:
        """A three-way merge that reverses the work's edits and keeps later ones, or why there is none."""
        assert delta.old and delta.new
        points = [
            delta.old.version,
            *(each for pair in delta.other_edits for each in pair),
            delta.new.version,
        ]
        versions = [version for version in points if version and version.kind == present.kind]
        if len(versions) != len(points):
            return "it was deleted, or became another type of file"
        meta: Meta | None = present.meta
        data = None
        for index in range(len(versions) - 2, -1, -2):
            found, left = versions[index : index + 2]
            meta = meta and _merged_attributes(left.meta, meta, found.meta)
            if not delta.rewritten or self._versions.same_contents(found, left):
                continue
            if present.kind != S_IFREG or any(v.meta.size > MAX_MERGE_SIZE for v in (found, left, present)):
                return f"it is not a text file of up to {MAX_MERGE_SIZE >> 20} MiB"
            try:
                ours: bytes = self._versions.read(present) if data is None else data
                texts = self._versions.read(left), ours, self._versions.read(found)
                data = merge(*texts)
            except Unavailable as reason:
                return str(reason)
            except CowfsError as error:
                self._plan.notes.append(Problem(path, Code.NOT_MERGED, error.message))
                return error.message
            if data is None:
                return "it is binary" if any(b"\0" in text for text in texts) else "the edits overlap"
        if meta is None:
            return "its mode, owner or attributes were changed again"
        action = Action(path, entry, Version(meta, node=entry.node), goal)
        if data is not None:
            action.target = Version(msgspec.structs.replace(meta, size=len(data)), data=data)
            self._rewrite(action, action.target, present)
        return action

    def explain(self, side: Side, entry: LiveEntry | None, interrupted: bool = False) -> str:
        """The message of a conflict. `entry` is None if the file has been deleted since."""
        if interrupted:
            return "something else changed it between two of the changes being taken back"
        verb = "changed again" if entry else "deleted"
        change = side.version.change
        assert change is not None
        later = self._reader.chains.since(change.oid, change.seq + 1)
        if not later:
            return f"{verb} underneath the mount"
        return f"{verb} {self.author(later[-1])}"

    def author(self, change: Change) -> str:
        """Says who made the change, in words that follow a verb such as "deleted"."""
        turn = self._reader.store.turn(change.step[0])
        if turn is None or turn.id < 0:
            return f"by restore {turn_ref(change.step[0])}"
        program = program_of(self._reader.store, change)
        if turn.kind == "unmarked":
            by = program or "an unknown program"
            return f"by {by}, outside any agent's turn (recorded as turn {turn.id})"
        return f"in turn {turn.id}" + (f" by {program}" if program else "")

    def check_allowed(self, action: Action) -> None:
        """Raises Unavailable if the action would overwrite a secret, or a guest's would touch another user's
        file.
        """
        # Secrets are not saved, so overwriting one would destroy its contents.
        if self._policy.skips_secrets and any(
            self._policy.is_secret(self._live.path(each.parent, each.name)) for each in action.quarantined()
        ):
            raise Unavailable(Reason.SECRET)
        guest = self._options.guest
        if guest is not None:
            owners = [each.info.st_uid for each in (*action.displaced, action.current) if each]
            if action.target:
                owners.append(action.target.meta.uid)
            if any(owner != guest for owner in owners):
                raise Unavailable(OTHER_USER)

    def retime(self, delta: Delta) -> Action | None:
        """The action that restores only the mtime of a file that the work rewrote with the same contents."""
        if not delta.old or not delta.new or delta.rewritten or delta.old.version.kind == S_IFDIR:
            return None
        entry, _ = self.find(delta.new)
        if entry is None or not self.is_as_left(delta.new.version, entry):
            return None
        if entry.info.st_mtime_ns == delta.old.version.meta.mtime or self._options.guest not in (
            None,
            entry.info.st_uid,
        ):
            return None
        return Action(self._reader.chains.path(delta.new.place, NOW), entry, delta.old.version, None)


def _is_backup_of(place: Place, other: Place) -> bool:
    """Some editors move the old file to `name~` and write a new one. That is an edit of `name`."""
    name = place[1]
    return place[0] == other[0] and other[1].startswith(name) and bool(_BACKUP.fullmatch(other[1], len(name)))


def _merged_attributes(base: Meta, ours: Meta, theirs: Meta) -> Meta | None:
    merged = msgspec.structs.replace(ours)
    for field in ("mode", "uid", "gid"):
        was, now, wanted = (getattr(meta, field) for meta in (base, ours, theirs))
        if wanted != was:
            if now not in (was, wanted):
                return None
            setattr(merged, field, wanted)
    if not same_xattrs(base.xattrs, theirs.xattrs):
        if not same_xattrs(ours.xattrs, base.xattrs) and not same_xattrs(ours.xattrs, theirs.xattrs):
            return None
        merged.xattrs = theirs.xattrs
    return merged
