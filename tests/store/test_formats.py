"""A store of each released format opens whole. Never make an archive here again once it is released.

format-N.tar.gz holds `workspace` and `store` as that version's `write_archive` left them: the first turns in
LMDB, and the last only in the journal. From format 2 on, the last has a held file.
"""

import os
import tarfile
from pathlib import Path

import pytest
from support.scenes import done, entry, kinds, paths, texts

from cowfs import Client
from cowfs.settings import NEVER_REWOUND, SECRET_PATTERNS
from cowfs.store.records import FORMAT

HERE = Path(__file__).parent
START = {"edited": "one", "d/deleted": "two", "old": "three", "twin": "four", "d/twin": "four"}


def write_archive(ws):
    ws.sh("mkdir d; echo one >edited; echo two >d/deleted; echo three >old; echo four >twin; ln twin d/twin")
    ws.sh("ln -s nowhere link; chmod 600 d/deleted; setfattr -n user.k -v value d/deleted")
    ws.mount("--store", ws.root / "store").client.checkpoint("start")
    with ws.client.turn("first"):
        for script in ("echo uno >edited; rm d/deleted link", "mv old new; rm d/twin"):
            with ws.client.step(script):
                ws.sh(script)
    ws.turn("echo mistake >added", "second")
    done(ws.client.undo())
    ws.client.gc()
    ws.turn("echo eins >t; mv t edited", "third")
    ws.kill_daemon()
    with tarfile.open(HERE / f"format-{FORMAT}.tar.gz", "x:gz") as archive:
        archive.add(f"{ws.under}/.", "workspace")
        for path in (ws.root / "store").iterdir():
            if path.name in ("format", "data.mdb", "held", "lock") or path.name.startswith("journal."):
                archive.add(path, f"store/{path.name}")


@pytest.mark.skipif(os.geteuid() != 0, reason="its files belong to root")
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_released_store_opens_whole(ws, number):
    with tarfile.open(HERE / f"format-{number}.tar.gz") as archive:
        archive.extractall(ws.root, filter="tar")
    assert len(list(ws.root.glob("store/held/*"))) == (number > 1)
    ws.mount("--store", ws.root / "store", "--adopt")
    assert (ws.root / "store/format").read_text() == f"{FORMAT}\n"
    client = Client(ws.path)
    assert client.check()["problems"] == []
    turns = [turn for turn in client.log(steps=True)["turns"] if turn["id"] <= 3]
    assert [(turn["label"], turn["undone"], len(turn["steps"])) for turn in turns] == [
        ("third", False, 1),
        ("second", True, 1),
        ("first", False, 2),
    ]
    assert kinds(client.show("1.2")) == {"new": "renamed", "d/twin": "deleted"}
    assert client.cat(3, "edited") == b"uno\n"
    assert client.quarantine_cat(entry(ws, "added")) == b"mistake\n"
    report = client.restore("start", force=True)  # A renamed file that was copied since cannot be verified.
    if number == 2:
        # This sample lacks the lock file, which has the time of the last change before the kill.
        assert (report["conflicts"], report["failures"], paths(report["left"])) == ([], [], ["."])
    else:
        done(report)
    assert texts(ws) == START
    assert os.readlink(ws / "link") == "nowhere"
    assert (ws / "d/deleted").stat().st_mode == 0o100600
    assert os.getxattr(ws / "d/deleted", "user.k") == b"value"


@pytest.mark.skipif(os.geteuid() != 0, reason="its files belong to root")
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_an_earlier_default_is_not_taken_for_a_choice(ws, number, monkeypatch):
    with tarfile.open(HERE / f"format-{number}.tar.gz") as archive:
        archive.extractall(ws.root, filter="tar")
    monkeypatch.setenv("COWFS_ADOPT", "1")
    settings = Client(ws.path, store=ws.root / "store").status()["settings"]
    assert settings["secret_patterns"] == list(SECRET_PATTERNS)
    assert settings["never_rewound"] == list(NEVER_REWOUND)
