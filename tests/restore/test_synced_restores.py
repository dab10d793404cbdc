"""A restore that has returned is on the disk, and has not waited for what other programs wrote."""

import subprocess

import pytest
from support.scenes import done
from workspaces import Workspace, manifest

SETUP = """
seq 30000 >rewritten; echo a >deleted; echo b >renamed; echo c >chmodded; ln -s rewritten link
mkdir -p tree/inner; for n in $(seq {files}); do seq $n >tree/inner/$n; done; sync -f .
"""
WORK = "echo x >rewritten; rm -r deleted link tree; mv renamed moved; chmod 600 chmodded; echo new >added"


@pytest.fixture
def slow_to_write(root, disks, monkeypatch):
    """A workspace and its store on a disk that commits nothing unless it is told to."""
    disks.mount(root / "disk", "ext4", 256)
    subprocess.run(["mount", "-o", "remount,commit=600", root / "disk"], check=True)
    monkeypatch.setenv("COWFS_HOME", str(root / "disk/state"))
    ws = Workspace(root / "disk")
    yield ws
    ws.close()


def after_a_power_cut(root, disks):
    disks.keep_what_is_on(root / "disk")
    (root / "cut").mkdir()
    subprocess.run(["mount", "-o", "loop", root / "disk.img.cut", root / "cut"], check=True)
    disks.points.append(root / "cut")
    return root / "cut"


@pytest.mark.parametrize("mounted", [True, False])
@pytest.mark.parametrize("files", [3, 300, 2000])
def test_a_restore_outlasts_a_power_cut_and_is_not_taken_back(root, disks, slow_to_write, files, mounted):
    ws = slow_to_write
    ws.sh(SETUP.format(files=files))
    before = ws.tree()
    ws.mount().turn(WORK)
    ws.client.gc()
    if not mounted:
        ws.unmount()
    ws.sh("sync -f $UNDER/")
    done(ws.client.undo())
    cut = after_a_power_cut(root, disks)
    assert manifest(cut / "workspace") == before
    ws.sh(
        f"COWFS_HOME={cut}/state cowfs -C {cut}/workspace show 1 --json | grep '\"undone\": *true'", cwd="/"
    )
    assert manifest(cut / "workspace") == before


def test_a_restore_leaves_what_others_wrote_to_the_kernel(root, disks, slow_to_write):
    ws = slow_to_write
    ws.sh(SETUP.format(files=200))
    ws.mount().turn(WORK)
    ws.client.gc()
    (ws.out / "unrelated").write_bytes(b"x" * (64 << 20))
    done(ws.client.undo())
    cut = after_a_power_cut(root, disks)
    assert (cut / "workspace/tree/inner/200").read_text().endswith("199\n200\n")
    assert not (cut / "out/unrelated").exists() or (cut / "out/unrelated").stat().st_size < 64 << 20
