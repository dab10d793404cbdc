"""With the workspace and the store on one full disk, only what a person deletes frees room."""

import shutil

import pytest
from support.disks import fill
from workspaces import Workspace, eventually

MIB = 1 << 20


@pytest.fixture(params=["tmpfs", "ext4"])
def shared(request, disks, root, monkeypatch):
    disks.mount(root / "disk", request.param, 64)
    monkeypatch.setenv("COWFS_HOME", str(root / "disk/state"))
    workspace = Workspace(root / "disk")
    yield workspace
    workspace.close()


def free(ws):
    return shutil.disk_usage(ws.out).free


def test_my_deletions_free_room_and_what_an_agent_deleted_stays(shared):
    shared.sh("for f in first second original; do head -c 10M /dev/urandom >$f; done; echo idea >note")
    original = (shared / "original").read_bytes()
    shared.mount().turn("rm original")
    shared.client.checkpoint("before")
    fill(shared.out)
    shared.client.checkpoint("full")  # It spends the reserve, after which ordinary changes are refused.
    shared.sh("rm first")
    eventually(lambda: free(shared) > 5 * MIB, 30)
    shared.sh("rm second")
    eventually(lambda: free(shared) > 15 * MIB, 30)
    assert shared.client.cat(1, "original") == original
    fill(shared.out)
    assert "erase original 1`" in shared.cowfs("status").stdout
    shared.cowfs("erase", "original", "1", "--yes")
    assert free(shared) > 5 * MIB
    assert shared.client.check()["ok"]


def test_a_file_that_would_have_to_be_copied_can_still_be_deleted(shared):
    shared.sh("head -c 20M /dev/urandom >big")
    shared.mount()
    with (shared.under / "big").open("ab"):  # A writer underneath keeps its inode from being held.
        fill(shared.out)
        shared.sh("rm big")
    eventually(lambda: free(shared) > 15 * MIB, 30)
    assert shared.client.show(1)["coverage"] == "none"
