"""Reasons are stored as codes. Stores and archives that hold the sentences of formats 1 and 2 still read."""

import shutil
from pathlib import Path

import msgspec
import pytest

from cowfs import Client
from cowfs.store import reasons
from cowfs.store.reasons import Reason
from cowfs.store.records import Change, Decoder, Gap, Step, encode
from cowfs.store.store import Store

OLD_SENTENCES = {
    "excluded": "excluded by a pattern",
    "secret": "its name looks secret, and secret_contents is skip",
    "too_large": "larger than max_file_size",
    "store_full": "written while the store's disk was full",
    "nameless": "changed through a descriptor whose name is unknown",
    "power_cut": "the machine stopped during this turn; changes of its last second may be unrecorded",
    "other_mount": "written under another mount inside the workspace, where nothing is recorded",
    "other_mount_unsearched": "another mount lies inside the workspace; any writes under it are not recorded",
    "expired": "its pre-image has expired",
    "purged": "it was purged from the quarantine",
    "missing": "its saved contents are missing from the store",
    "altered": "its saved contents were altered in the store",
    "record_lost": "its record in the store was damaged",
    "records_lost": "the store was damaged, and records of this work may be lost",
}


@pytest.mark.parametrize(("code", "stored"), [*OLD_SENTENCES.items(), ("unknown", "any other text")])
def test_an_old_sentence_is_read_as_its_code_however_it_is_worded_now(code, stored, monkeypatch):
    monkeypatch.setitem(reasons._SENTENCES, Reason(code), "reworded")
    change = Decoder(Change)(encode(Change(2, (1, 1), 3, 0, 0, None, None, None, why_unsaved=stored)))
    step = Decoder(Step)(encode(Step((1, 1), "", "", 0.0, 1, gaps={stored: Gap(1, [b"f"])})))
    assert (change.why_unsaved.value, step.gaps) == (code, {Reason(code): Gap(1, [b"f"])})
    assert stored.encode() not in encode(change) + encode(step)


def test_every_reason_has_a_sentence_of_its_own_and_only_none_is_false():
    assert len({str(reason) for reason in Reason}) == len(Reason)
    assert [reason for reason in Reason if not reason] == [Reason.NONE]


def rewrite_with_sentences(directory, number):
    """Puts the records back as format `number` had them."""
    store = Store(str(directory), "", (0, 0))
    for change in list(store.changes()):
        store.put_change(
            msgspec.structs.replace(change, why_unsaved=OLD_SENTENCES.get(change.why_unsaved.value, ""))
        )
    for step in list(store.all_steps()):
        step.gaps = {OLD_SENTENCES[reason.value]: gap for reason, gap in step.gaps.items()}
        step.summary = None
        store.put_step(step)
    store.close()
    Path(directory, "format").write_text(f"{number}\n")


def gaps(report):
    return {gap["reason"]: gap["paths"] for gap in report["gaps"]}


@pytest.mark.parametrize("number", [1, 2])
def test_an_old_store_and_its_archive_report_their_gaps_as_sentences(ws, number):
    ws.sh("echo 1 >small; echo 1 >log; head -c 9000 /dev/urandom >big")
    ws.mount("--store", ws.root / "store", "--exclude", "log", "--max-file-size", "1K").turn("rm *")
    ws.unmount()
    rewrite_with_sentences(ws.root / "store", number)
    expected = {str(Reason.EXCLUDED): ["log"], str(Reason.TOO_LARGE): ["big"]}
    assert gaps(ws.client.show(1)) == expected

    ws.cowfs("export", ws.root / "archive")
    copy = shutil.copytree(ws.path, ws.root / "copy")
    ws.cowfs("-C", copy, "import", ws.root / "archive")
    report = Client(copy).undo(1, force=True)
    assert (gaps(report), report["outcome"]) == (expected, "partial")
    assert (copy / "small").read_text() == "1\n"
