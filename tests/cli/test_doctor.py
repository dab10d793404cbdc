"""`doctor` tries its mount where the workspace is, since some machines refuse only that."""

import errno
import json
import os

import pytest
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import COWFS

from cowfs.cli import main


def trial(report):
    return [check for check in report["checks"] if check["name"] == "trial mount"]


def test_it_mounts_beside_the_workspace_and_leaves_nothing(ws):
    ws.mount()
    before = sorted(os.listdir(ws.root))
    assert [check["detail"] for check in trial(ws.json("doctor"))] == [f"worked in {ws.root}, accelerated"]
    assert sorted(os.listdir(ws.root)) == before
    assert ws.client.log()["turns"] == []


def test_it_says_that_musl_is_not_supported(ws, monkeypatch, capfd):
    def confstr(name):
        raise OSError(errno.EINVAL, "Invalid argument")  # musl knows no version of glibc.

    monkeypatch.setattr(os, "confstr", confstr)
    assert main(["-C", str(ws.path), "doctor", "--json"]) == 1
    [problem] = [
        check for check in json.loads(capfd.readouterr().out)["checks"] if check["state"] == "problem"
    ]
    assert "Alpine" in problem["detail"]


@needs_root
@pytest.mark.parametrize("refusal", ["filesystem", "path"])
def test_a_place_that_fusermount_refuses_is_a_problem_with_its_own_remedy(ws, refusal):
    # With neither AppArmor nor 9p at hand, a script stands in front of fusermount3, and fails in the
    # workspace with the words of the real one.
    said = {
        "filesystem": "mounting over filesystem type 0x01021997 is forbidden",
        "path": "mount failed: Permission denied",
    }[refusal]
    (ws.out / "refusing").write_text(
        f'#!/bin/sh\ncase "$*" in *{ws.path}/*) echo "fusermount3: {said}" >&2; exit 1;; esac\n'
        f'exec {ws.out}/real "$@"\n'
    )
    setup = f"""{like_a_desktop(ws.out)}
        cd {ws.out}; cp -p /usr/bin/fusermount3 real; chmod 755 refusing
        mount --bind refusing /usr/bin/fusermount3
        mkdir upper work; mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work etc /etc
        mount --bind rig/passwd /etc/passwd; mkdir -p /etc/apparmor.d; touch /etc/apparmor.d/fusermount3
        chown {ALICE} {ws.path} {ws.root}/home {ws.root}/run"""
    with Namespace(ws, setup, prefix=as_user(ALICE)) as alice:
        report = json.loads(alice.sh(f"COWFS_HOME=~/state {COWFS} doctor --json", status=1))
    [problem] = trial(report)
    assert (problem["state"], said in problem["detail"]) == ("problem", True)
    assert ("/mnt/c" if refusal == "filesystem" else f'umount "{ws.path}/{{,**/}}",') in problem["fix"]
    assert os.listdir(ws.path) == []
