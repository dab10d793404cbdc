"""Edits underneath the mount show through it, and are never overwritten silently.

The kernel may cache an answer for a day, so each of these fails unless the edit is noticed.
Run with -s for the time that each took to show.
"""

import contextlib
import mmap
import os
import subprocess
import time
from pathlib import Path

import pytest
from support.rigs import Namespace, frozen, needs_root, seconds_until, shell
from workspaces import eventually, manifest

BEFORE = """
    mkdir -p d/deep e again moved; echo 1 >same; echo 1 >d/f; echo 1 >d/deep/f; echo 2 >e/f; echo 1 >moved/f
    echo 1 >again/f; echo 1 >linked; ln linked ../out/linked; echo 1 >saved; echo 1 >kind; ln -s one link"""
EDITS = {
    "same size and mtime": "touch -r same ../out/t; echo 2 >same; touch -r ../out/t same",
    "a new name": "echo 1 >d/missing",
    "an atomic save": "echo 2 >tmp; touch -r saved tmp; mv tmp saved",
    "a hard link outside": "echo 2 >../out/linked",
    "a new hard link": "ln d/f e/second; echo 3 >e/second",
    "mode and xattrs": "chmod 600 d/f; setfattr -n user.a -v b d/f; chmod 700 d",
    "a renamed directory": "mv moved e/moved; echo 2 >e/moved/f",
    "swapped directories": "mv d swap; mv e d; mv swap e",
    "a directory made again": "rm -r again; mkdir again; echo 1 >again/missing",
    "an edit in it": "echo 2 >again/missing",
    "another kind": "rm kind; mkdir kind",
    "a symlink": "rm link; ln -s two link",
    "a name that came and went": "touch e/brief; rm e/brief",
    "deletions": "rm -r e same",
}


def mirrors(mounted, under):
    """Also leaves the kernel with every name, page and listing cached, and a miss in each directory."""
    with contextlib.suppress(OSError):
        expected = manifest(under, times=True)
        misses = [os.path.join(os.fsdecode(os.path.dirname(name)), "missing") for name in expected]
        return manifest(mounted, times=True) == expected and all(
            os.path.lexists(mounted / name) == os.path.lexists(under / name) for name in misses
        )
    return False


def edit(workspace, script):
    """`cd` would find the mount again by its path, so the shell starts underneath."""
    script = script.replace("../out", str(workspace.out))
    subprocess.run(["bash", "-ec", script], cwd=workspace.under, check=True)


def each_edit_shows(workspace, mounted):
    eventually(lambda: mirrors(mounted, workspace.under))
    for name, script in EDITS.items():
        edit(workspace, script)
        print(f"{seconds_until(lambda: mirrors(mounted, workspace.under)):.2f} s: {name}")


def test_each_kind_of_edit_shows(both):
    edit(both, BEFORE)
    each_edit_shows(both, both.mount().path)
    assert both.client.log()["turns"] == []


@needs_root
@pytest.mark.parametrize(("limit", "value"), [("watches", 1), ("instances", 0)])
def test_each_edit_shows_past_the_inotify_limits(both, limit, value):
    edit(both, BEFORE)
    setting = f"/proc/sys/user/max_inotify_{limit}"  # of the new user namespace alone
    with Namespace(both, f"echo {value} >{setting}", own_users=True) as inside:
        inside.mount()
        each_edit_shows(both, inside.path)
        assert f"max_user_{limit}" in inside.json("status")["warnings"][0]
        inside.sh(f"echo 1000 >{setting}")
        eventually(lambda: not inside.json("status")["warnings"])
        assert mirrors(inside.path, both.under)
        edit(both, "echo 5 >again/missing")
        eventually(lambda: mirrors(inside.path, both.under))


@needs_root
def test_each_edit_shows_on_a_filesystem_that_reports_nothing(both):
    edit(both, BEFORE)
    options = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
    setup = f"""cd {both.out}; mkdir real shared; mount --bind {both.path} real
        bindfs -n -o {options} $PWD/real $PWD/shared; mount --bind shared {both.path}"""
    with Namespace(both, setup) as inside:
        try:
            inside.mount()
            each_edit_shows(both, inside.path)
            assert "shared filesystem" in inside.json("status")["warnings"][0]
        finally:
            inside.kill_daemon()
            shell(inside.enter, f"umount -l {both.path} {both.path} {both.out}/shared")


def test_all_edits_show_after_the_event_queue_overflows(both):
    edit(both, BEFORE + "; touch a b")
    both.mount()
    assert mirrors(both.path, both.under)
    with frozen(both.client.status()["pid"]):
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
            os.utime(both.under / "ab"[number % 2])
        edit(both, "\n".join(list(EDITS.values())[:-1]))
    print(f"{seconds_until(lambda: mirrors(both.path, both.under)):.2f} s: overflow")
    edit(both, "echo 3 >again/missing; echo 3 >d/moved/f")
    eventually(lambda: mirrors(both.path, both.under))


def test_edits_that_raise_no_event_are_found(both):
    both.sh("echo 1 >mapped; echo 1 >linked")
    both.mount()
    with open(both.under / "mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        assert both.sh("cat mapped linked") == "1\n1"
        mapping[:1] = b"2"
        edit(both, "ln linked ../out/late; echo 2 >../out/late")
        eventually(lambda: both.sh("cat mapped linked") == "2\n2")


def test_a_write_never_lands_in_a_file_that_took_over_the_inode_number(both):
    both.sh("echo old >old")
    both.mount()
    fd = os.open(both / "old", os.O_RDWR)
    edit(both, "rm old; echo new >new")
    eventually(lambda: not (both / "old").exists())
    for use in (lambda: os.write(fd, b"BAD"), lambda: os.close(fd)):
        with contextlib.suppress(OSError):
            use()
    assert (both.under / "new").read_text() == (both / "new").read_text() == "new\n"


def test_a_name_made_underneath_is_listed_though_we_change_it_first(both):
    both.mount()
    for number in range(3):
        assert len(os.listdir(both.path)) == number
        (both.under / f"f{number}").touch()
        (both / f"f{number}").chmod(0o600)
        eventually(lambda: f"f{number}" in os.listdir(both.path))  # noqa: B023


def test_appends_from_both_sides_lose_nothing(both):
    both.sh("touch log")
    both.mount()
    for number in range(40):
        with open((both.under if number % 2 else both.path) / "log", "a") as file:
            file.write(f"{number}\n")
    assert (both.under / "log").read_text().split() == [str(number) for number in range(40)]
    eventually(lambda: mirrors(both.path, both.under))


@pytest.mark.parametrize("mounted", [True, False])
def test_an_undo_does_not_overwrite_an_edit_of_the_same_size_and_mtime(ws, mounted):
    ws.sh("echo 0 >same")
    ws.mount().turn("echo 1 >same")
    if not mounted:
        ws.unmount()
    time.sleep(0.02)  # Before Linux 6.13, a ctime moves only with the clock's tick.
    edit(ws, EDITS["same size and mtime"])
    assert [each["path"] for each in ws.client.undo()["conflicts"]] == ["same"]
    assert (ws.under / "same").read_text() == "2\n"
    assert ws.client.undo(force=True)["quarantined"] == ["same"]
    assert (ws / "same").read_text() == "0\n"
    assert ws.client.quarantine_cat(ws.client.quarantine()["entries"][0]["id"]) == b"2\n"
