"""Masks credentials in labels, which are prompts and commands.

Every result of a method passes through here.
"""

import os
from contextlib import suppress
from functools import lru_cache
from stat import S_IFREG
from weakref import WeakKeyDictionary

from cowfs.capture.turns.open_turns import step_ref
from cowfs.errors import CowfsError
from cowfs.history import refs
from cowfs.history.reader import Reader
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Step
from cowfs.text import secret_labels
from cowfs.text.secret_names import SecretNames
from cowfs.text.secrets import mask
from cowfs.workspace.workspace import Workspace

_LARGEST_SECRET_FILE = 1 << 20
# Masked labels of ended turns, by turn, end time and label, so that `log` reads their files only once.
_remembered: WeakKeyDictionary[Workspace, dict[tuple[int, float | None, str], str]] = WeakKeyDictionary()


@lru_cache(maxsize=1024)
def _by_form(label: str, is_secret: SecretNames) -> tuple[str, bool]:
    """Masks what looks like a credential. Also returns whether the label mentions a secret file."""
    if secret_labels.mentions_a_secret_file(label, is_secret):
        return mask(secret_labels.mask_arguments(label, is_secret)), True
    return mask(label), False


def masked_at_once(workspace: Workspace, label: str) -> str:
    """Masks without reading files. If the label mentions a secret file, any possible value is masked."""
    is_secret = workspace.policy.secret_names
    shown, mentions_a_secret_file = _by_form(label, is_secret)
    return secret_labels.mask_words(shown, is_secret) if mentions_a_secret_file else shown


class Masker:
    """Masks the labels of one result.

    `may_wait` says whether it may wait for the history lock, which a restore can hold for a long time.
    Without the lock it masks more words than necessary.
    """

    def __init__(self, workspace: Workspace, may_wait: bool = False) -> None:
        self._workspace, self._may_wait = workspace, may_wait
        self._values: dict[int, set[str]] = {}  # by turn
        # Every line of a blame repeats its step's label. `functools.cache` around a method would make a
        # reference cycle for each call, and the daemon seldom collects those.
        self._shown: dict[tuple[str, str], str] = {}

    def mask_result(self, result: object) -> None:
        """Masks each label and commit subject in place, and marks each object that this changed."""
        if isinstance(result, list):
            # All items of a list have the same shape, so the first tells whether any of them has a label.
            if result and isinstance(result[0], dict) and result[0].keys() & {"label", "ref", "subject"}:
                for each in result:
                    self.mask_result(each)
        elif isinstance(result, dict):
            for value in result.values():
                if isinstance(value, list | dict):
                    self.mask_result(value)
            for field, ref in (("label", result.get("ref") or result.get("id")), ("subject", None)):
                text = result.get(field)
                if isinstance(text, str) and (shown := self._masked(text, str(ref or ""))) != text:
                    result.update({field: shown, "masked": True})

    def _masked(self, label: str, ref: str) -> str:
        if (label, ref) not in self._shown:
            self._shown[label, ref] = self.masked(label, ref)
        return self._shown[label, ref]

    def masked(self, label: str, ref: str = "") -> str:
        """`ref` is the turn or step that has this label."""
        shown, mentions_a_secret_file = _by_form(label, self._workspace.policy.secret_names)
        lock = self._workspace.history_lock
        if not mentions_a_secret_file or not ref[:1].isdigit():
            return shown
        if lock.acquire(blocking=self._may_wait):
            try:
                with suppress(CowfsError):
                    return self._without_values(shown, ref)
            finally:
                lock.release()
        return masked_at_once(self._workspace, label)

    def _without_values(self, label: str, ref: str) -> str:
        """Masks the values in the turn's secret files.

        Nothing else tells which word of a sentence is a password.
        """
        with self._workspace.reading() as reader:
            work = refs.resolve(reader.store, ref.partition(".")[0])
            if not isinstance(work, refs.Work):
                return label
            # Work that is still open may not have written its values yet.
            if not work.turn.ended and not any(
                step.ended and step_ref(step.id) == ref for step in work.steps
            ):
                return secret_labels.mask_words(label, self._workspace.policy.secret_names)
            known = _remembered.setdefault(self._workspace, {}) if work.turn.ended else {}
            key = (work.turn.id, work.turn.ended, label)
            if key not in known:
                try:
                    if work.turn.id not in self._values:
                        found = (self._values_of(reader, step) for step in work.steps)
                        self._values[work.turn.id] = set().union(*found)
                    known[key] = secret_labels.mask_values(label, self._values[work.turn.id])
                except Unavailable:  # Erasing a secret file must not bring its values back into view.
                    return secret_labels.mask_words(label, self._workspace.policy.secret_names)
            return known[key]

    def _values_of(self, reader: Reader, step: Step) -> set[str]:
        """The values in the secret files that the step changed, as they were before it and after it."""
        values: set[str] = set()
        for side in (side for delta in reader.deltas([step]) for side in (delta.old, delta.new) if side):
            is_small_file = side.version.kind == S_IFREG and side.version.meta.size <= _LARGEST_SECRET_FILE
            if is_small_file and self._workspace.policy.is_secret(side.path):
                values |= secret_labels.values_in(os.fsdecode(reader.versions.read(side.version)))
        return values
