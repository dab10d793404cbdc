"""The mount outlives its daemon. `scripts/kills --handover` kills it 1,000 times."""

import contextlib
import fcntl
import json
import mmap
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from daemon.handovers import Soak
from support.rigs import needs_root
from workspaces import COWFS, eventually, guardian_of, kill, manifest

import cowfs
from cowfs import CowfsError
from cowfs.daemon.handover import next_command
from cowfs.daemon.handover.guardian import MOST_CRASHES
from cowfs.linux import libc


@pytest.fixture
def tripwire(ws, monkeypatch):
    """Within `with tripwire("after rename"):` the daemon dies at that point."""
    armed = ws.out / "tripwire"
    monkeypatch.setenv("TRIPWIRE", str(armed))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("tripwire")))

    @contextlib.contextmanager
    def arm(wire):
        armed.write_text(wire)
        yield
        assert "!" in wire or not armed.exists(), f"the daemon never came to {wire}"

    return arm


def uncached(fd):
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    return os.pread(fd, 100, 0)


def test_all_that_is_open_carries_over(ws):
    ws.sh("mkdir -p a/b gone; for f in a/b/f deleted mapped linked; do echo 0 >$f; done; ln linked unseen")
    before = ws.tree()
    ws.mount()
    with ws.client.turn(), contextlib.ExitStack() as stack:
        ws.sh("echo 0 >new")
        files = {
            name: os.open(ws / name, os.O_RDWR | os.O_APPEND)
            for name in ("a/b/f", "deleted", "new", "linked")
        }
        directory, removed = (os.open(ws / name, os.O_RDONLY) for name in ("a/b", "gone"))
        for fd in (*files.values(), directory, removed):
            stack.callback(os.close, fd)
        with open(ws / "mapped", "r+b") as file:
            view = stack.enter_context(mmap.mmap(file.fileno(), 0))
        fcntl.flock(files["a/b/f"], fcntl.LOCK_EX)
        view[:1] = b"1"
        ws.sh("mv a moved; rm deleted new; rmdir gone; rm linked")
        for line in (b"1\n", b"2\n"):
            ws.crash_daemon()
            for fd in files.values():
                os.write(fd, line)
        assert {uncached(fd) for fd in files.values()} == {b"0\n1\n2\n"}
        assert (os.listdir(directory), os.listdir(removed)) == (["f"], [])
        ws.sh("! flock --nonblock moved/b/f true")
        view.flush()
        assert (ws.under / "mapped").read_text() == "1\n"
        assert ws.client.status()["restarts"] == 2
    assert [turn["id"] for turn in ws.client.log()["turns"]] == [1]
    assert ws.client.log()["unmounted"] == []
    assert ws.client.undo()["outcome"] == "done"
    assert ws.tree() == before


@pytest.mark.parametrize("when", [pytest.param("before", marks=pytest.mark.slow), "after"])
def test_a_call_that_was_cut_off_happens_once(ws, tripwire, when):
    ws.sh("echo a >a; echo b >b; echo 0 >log; echo old >old")
    before = ws.mount().tree()
    top, log = os.open(ws.path, os.O_RDONLY), os.open(ws / "log", os.O_WRONLY | os.O_APPEND)
    calls = [
        ("make", lambda: os.close(os.open(ws / "new", os.O_CREAT | os.O_EXCL))),
        ("make", lambda: os.mkdir(ws / "d")),
        ("link", lambda: os.link(ws / "new", ws / "d/link")),
        ("remove", lambda: os.unlink(ws / "new")),
        ("rename", lambda: os.rename(ws / "d/link", ws / "old")),
        ("rename", lambda: libc.renameat2(top, b"a", top, b"b", libc.RENAME_EXCHANGE)),
        ("write", lambda: os.write(log, b"1\n")),
        ("set_xattr", lambda: os.setxattr(ws / "a", "user.k", b"v", os.XATTR_CREATE)),
    ]
    with ws.client.turn():
        for method, call in calls:
            with tripwire(f"{when} {method}"):
                call()
    os.close(top)
    os.close(log)
    assert sorted(ws.tree()) == [b"a", b"b", b"d", b"log", b"old"]
    assert ws.sh("cat a b log old").split() == ["b", "a", "0", "1"]
    assert ws.client.undo()["outcome"] == "done"
    assert ws.tree() == before


def test_an_open_file_follows_a_rename_that_was_cut_off_while_it_was_recorded(ws, tripwire):
    ws.sh("mkdir d; echo 0 >d/f")
    with open(ws.mount() / "d/f", "ab", buffering=0) as file:
        with tripwire("before attach"):
            os.rename(ws / "d", ws / "e")
        ws.crash_daemon()
        file.write(b"1\n")
    assert (ws.under / "e/f").read_text() == "0\n1\n"


@needs_root
def test_a_file_that_was_cut_off_while_it_was_created_gets_its_owner(ws, tripwire):
    ws.path.chmod(0o777)
    ws.mount("--allow-other")
    with tripwire("before chown"):
        ws.sh("setpriv --reuid 1234 --regid 1234 --clear-groups touch f")
    assert ws.sh("stat -c %u:%g f") == "1234:1234"


def test_a_call_that_was_waiting_for_its_pre_image_goes_on(ws, tripwire):
    ws.sh("head -c 4M /dev/urandom >large")
    before = ws.mount().tree()
    with ws.client.turn(), tripwire("before stream"):
        os.truncate(ws / "large", 0)
    ws.client.undo()
    assert ws.tree() == before


@needs_root
def test_further_roots_and_unlinked_files_carry_over(ws):
    (ws.out / "lib").mkdir()
    (ws.out / "lib/f").write_text("0\n")
    ws.mount("--also", ws.out / "lib")
    with (
        ws.client.turn(),
        open(ws.out / "lib/f", "ab", buffering=0) as file,
        tempfile.TemporaryFile(dir=ws.path) as nameless,
    ):
        os.write(nameless.fileno(), b"kept")
        ws.crash_daemon()
        file.write(b"1\n")
        assert uncached(nameless.fileno()) == b"kept"
    assert [each["path"] for each in ws.client.undo()["changes"]] == ["../out/lib/f"]
    ws.unmount()
    assert (ws.out / "lib/f").read_text() == "0\n"


def test_a_restore_that_was_cut_off_is_taken_back(ws, tripwire):
    ws.mount().turn("echo a >a; echo b >b")
    after = ws.tree()
    with tripwire("after remove"), pytest.raises(CowfsError, match="lost the cowfs daemon"):
        ws.client.undo()
    eventually(lambda: manifest(ws.path) == after)
    assert ws.client.undo()["outcome"] == "done"
    assert ws.tree() == {}


def test_what_changed_underneath_meanwhile_shows(ws):
    ws.sh("mkdir d; echo 1 >d/edited; echo 1 >d/deleted")
    ws.mount().sh("cat d/*; test ! -e d/new")
    daemon = ws.client.status()["pid"]
    os.kill(daemon, signal.SIGSTOP)
    ws.sh("echo 2 >edited; rm deleted; echo 3 >new", cwd=ws.under / "d")
    kill(daemon)
    eventually(
        lambda: ws.sh("cd d; ls; cat new edited deleted || true").split() == ["edited", "new", "3", "2"]
    )
    ws.sh("echo 4 >edited", cwd=ws.under / "d")
    eventually(lambda: (ws / "d/edited").read_text() == "4\n")


def test_a_file_that_took_a_deleted_ones_inode_number_meanwhile_is_not_mistaken_for_it(ws):
    ws.sh("echo 1 >old")
    number = (ws.under / "old").stat().st_ino
    daemon = ws.mount().client.status()["pid"]
    old = os.open(ws / "old", os.O_RDWR)
    try:
        assert os.read(old, 9) == b"1\n"
        os.kill(daemon, signal.SIGSTOP)
        # No child is started: closing its copy of `old` would wait for the stopped daemon.
        (ws.under / "old").unlink()
        for n in range(100):
            (ws.under / f"new{n}").write_text("3\n")
        kill(daemon)
        successors = [each.name for each in os.scandir(ws.under) if each.inode() == number]
        if not successors:
            pytest.skip("this filesystem did not reuse the inode number")
        assert (ws / successors[0]).read_text() == "3\n"
        with pytest.raises(OSError):
            os.pwrite(old, b"x", 0)
    finally:
        with contextlib.suppress(OSError):
            os.close(old)
    assert (ws.under / successors[0]).read_text() == "3\n"


def test_sessions_keep_their_processes_and_steps(ws):
    ws.mount()
    command = [
        COWFS,
        "-C",
        ws.path,
        "run",
        "--session",
        "agent",
        "--",
        "sh",
        "-c",
        "echo >1; read _; echo >2",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd="/") as agent:
        eventually((ws / "1").exists, 60)
        with ws.client.turn(), ws.client.step("by hand"):
            ws.crash_daemon()
            ws.sh("echo >3")
            agent.communicate(b"\n")
    changed = {ref: [each["path"] for each in ws.client.show(ref)["changes"]] for ref in ("1", "2.1")}
    assert changed == {"1": ["1", "2"], "2.1": ["3"]}
    assert ws.client.status()["open_turns"] == []


def test_a_daemon_that_keeps_dying_leaves_the_mount_closed(ws, tripwire):
    ws.mount().turn("echo a >f")
    with tripwire("before make!always"), pytest.raises(OSError, match=r"abort|not connected"):
        (ws / "poison").mkdir()
    status = eventually(lambda: (found := ws.client.status())["state"] == "dead" and found)
    assert f"died {MOST_CRASHES} times in a row" in Path(status["store"], "daemon.log").read_text()
    assert sorted(manifest(ws.under)) == [b"f"]


def test_a_lost_guardian_is_replaced(ws):
    daemon = ws.mount().client.status()["pid"]
    with open(ws / "f", "wb", buffering=0) as file:
        kill(guardian_of(daemon))
        eventually(lambda: ws.client.status()["restarts"] == 1, 60)
        ws.crash_daemon()
        file.write(b"still open")
    assert (ws.under / "f").read_text() == "still open"


def test_restart_takes_new_settings_and_disturbs_nothing(ws):
    first = ws.json("mount", "--max-store-size", "1g")
    events, heard = ws.client.events(), []
    listener = threading.Thread(target=lambda: heard.extend(event["event"] for event in events))
    listener.start()
    with ws.client.turn(), open(ws / "f", "wb", buffering=0) as file:
        second = ws.json("restart", "--keep-turns", 7)
        file.write(b"still open")
    assert second["pid"] != first["pid"]
    assert (second["settings"]["keep_turns"], second["max_store_size"]) == (7, 1 << 30)
    assert [turn["id"] for turn in second["open_turns"]] == [1]
    assert "allow_other cannot change" in ws.json("restart", "--allow-other", status=1)["error"]["message"]
    assert ws.json("mount", "--max-store-size", "1g", "--keep-turns", 7)["pid"] == second["pid"]
    assert "another keep_turns" in ws.json("mount", "--max-store-size", "1g", status=1)["error"]["message"]
    ws.client.checkpoint()
    ws.unmount()
    listener.join()
    assert "checkpoint" in heard


def test_a_daemon_in_the_foreground_restarts_in_its_own_process(ws):
    with subprocess.Popen(
        [COWFS, "mount", ws.path, "--foreground", "--json"], stdout=subprocess.PIPE
    ) as daemon:
        assert json.loads(daemon.stdout.readline())["outlives_daemon"]
        assert (ws.json("restart")["pid"], daemon.poll()) == (daemon.pid, None)
        ws.unmount()
    assert daemon.returncode == 0


def test_mount_makes_the_mount_of_a_run_stay(ws):
    ws.cowfs("run", "--", COWFS, "mount")
    assert ws.client.status()["mounted"]


def test_without_the_accelerator_it_says_that_it_cannot(ws):
    assert not ws.json("mount", "--no-accelerator")["outlives_daemon"]
    assert "without the accelerator" in ws.json("restart", status=1)["error"]["message"]


def test_a_daemon_of_another_version_is_refused_before_it_acts(ws, monkeypatch):
    ws.mount().turn("echo new > file")
    monkeypatch.setattr(cowfs, "__version__", "999.0.0")
    with cowfs.Client(ws.path) as client, pytest.raises(CowfsError, match=r"version 999\.0\.0") as refusal:
        client.undo()
    assert "run `cowfs restart`" in refusal.value.hint
    assert (ws / "file").read_text() == "new\n"


def test_a_cowfs_inside_the_workspace_is_started_from_underneath(ws, monkeypatch):
    subprocess.run(["cp", "-r", Path(cowfs.__file__).parent, ws.path], check=True)
    monkeypatch.setenv("PYTHONPATH", str(ws.path))
    ws.mount().crash_daemon()
    assert ws.client.status()["restarts"] == 1
    assert (
        next_command.command(next_command.this_installation(), {os.path.realpath(sys.base_prefix): 3}) == []
    )


def test_unmount_follows_a_renamed_parent(ws):
    (ws.out / "a/w").mkdir(parents=True)
    ws.cowfs("mount", ws.out / "a/w")
    (ws.out / "a").rename(ws.out / "b")
    assert ws.json(f"-C {ws.out}/b/w status")["workspace"] == str(ws.out / "b/w")
    ws.cowfs("unmount", ws.out / "b/w")
    assert not os.path.ismount(ws.out / "b/w")
    assert os.listdir(ws.out / "b/w") == []


@pytest.mark.slow
def test_programs_notice_no_kill(ws):
    Soak(ws, seed=1).run(kills=20)


def test_a_listing_that_ends_under_the_next_daemon_leaves_the_directory_listable(ws):
    ws.sh("mkdir d; touch d/a d/b")
    ws.mount()
    with os.scandir(ws / "d") as entries:
        next(entries)
        ws.crash_daemon()
        list(entries)
    assert ws.sh("touch d/c; ls d").split() == ["a", "b", "c"]


@pytest.mark.parametrize("descriptors", [128, 4096])
def test_unchanged_directories_are_watched_again_and_their_open_files_carry_over(ws, descriptors):
    """With 128 descriptors most nodes have only a hash. C takes several calls to reach the deepest."""
    directories = [*(f"wide/{number}" for number in range(100)), *("d/" * depth for depth in range(1, 40))]
    for each in directories:
        (ws.under / each).mkdir(parents=True)
        (ws.under / each / "f").write_text(each)
    ws.cowfs("mount", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors,) * 2))
    with contextlib.ExitStack() as stack:
        files = {each: stack.enter_context(open(ws / each / "f", "rb")) for each in directories}
        assert not any((ws / each / "new").exists() for each in directories)
        for _ in range(2):
            ws.crash_daemon()
            assert [uncached(file.fileno()).decode() for file in files.values()] == directories
    for each in directories:
        (ws.under / each / "new").touch()
    eventually(lambda: all((ws / each / "new").exists() for each in directories))
    assert ws.client.status()["warnings"] == []
