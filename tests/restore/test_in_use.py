"""Restoring files that other programs have locked, are running or have mapped."""

import contextlib
import os
import subprocess
import sys

import pytest
from support.scenes import REPOSITORY, done, paths
from workspaces import COWFS

LOCKS = {
    "record": "fcntl.lockf(file, fcntl.LOCK_EX)",
    "shared record": "fcntl.lockf(file, fcntl.LOCK_SH, 1, 1 << 30)",
    "flock": "fcntl.flock(file, fcntl.LOCK_EX)",
    "OFD": "fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack('h30x', fcntl.F_WRLCK))",
    "flock(1)": "subprocess.run(['flock', '0'], stdin=file, check=True)",
}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces and mounts")


@contextlib.contextmanager
def waiting(*command, cwd):
    """A program that prints a line when it is ready, and goes on once its input ends. `said` is the rest."""
    with subprocess.Popen(
        command, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
        process.said = process.communicate(timeout=60)[0].strip()
    assert process.returncode == 0


def python(statements):
    script = f"import ctypes, fcntl, struct, subprocess, sys; {statements}"
    return sys.executable, "-uc", script.replace("WAIT", "print('ready'); sys.stdin.read()")


def locking(lock, name="index"):
    return python(f"file = open({name!r}, 'r+'); {LOCKS[lock]}; WAIT; print(file.read())")


@pytest.mark.parametrize("lock", LOCKS)
def test_a_locked_file_is_a_conflict_that_names_the_process(ws, lock):
    ws.sh("echo 0 | tee index >f")
    ws.mount().turn("echo 1 | tee index >f")
    with waiting(*locking(lock), cwd=ws.path) as holder:
        report = ws.json("undo", status=3)
    (conflict,) = report["conflicts"]
    assert conflict["path"] == "index" and f"(pid {holder.pid})" in conflict["reason"]
    assert "merge" not in report["ways_out"] and holder.said == "1"
    done(ws.client.undo())


@pytest.mark.parametrize("others", [0, 200])
@pytest.mark.parametrize("side", ["path", "under"])
def test_a_lock_counts_on_either_side_of_the_mount_in_a_restore_of_any_size(both, side, others):
    both.sh("echo 0 >index")
    both.mount().turn(f"echo 1 >index; seq {others} | xargs -r touch")
    with waiting(*locking("flock"), cwd=getattr(both, side)):
        assert paths(both.json("undo", status=3)["conflicts"]) == ["index"]
    done(both.client.undo())


def test_a_lock_counts_with_nothing_mounted_and_force_gives_the_name_to_a_new_file(ws):
    ws.sh("echo 0 >index")
    ws.mount().turn("echo 1 >index")
    ws.unmount()
    with waiting(*locking("record"), cwd=ws.path) as holder:
        assert paths(ws.json("undo", status=3)["conflicts"]) == ["index"]
        assert f"(pid {holder.pid})" in done(ws.json("undo", "--force"))["notes"][0]["reason"]
    assert (holder.said, ws.sh("cat index")) == ("1", "0")


def test_a_locked_file_that_git_ignores_still_stops_the_restore(ws):
    ws.sh(f"echo index >.gitignore; {REPOSITORY}; echo 0 >index")
    ws.mount().turn("echo 1 | tee index >f")
    ws.sh("echo 2 >index")
    with waiting(*locking("record"), cwd=ws.path) as holder:
        assert f"(pid {holder.pid})" in ws.json("undo", status=3)["conflicts"][0]["reason"]


def test_one_lock_file_protects_the_files_that_its_holder_edits(ws):
    ws.sh("mkdir -p db/tables; touch db/lock; echo 0 | tee db/tables/a db/log >db/read")
    ws.mount().turn("echo 1 | tee db/tables/a db/log >db/read")
    files = "files = open('db/tables/a', 'r+'), open('db/log', 'a+'), open('db/read')"
    with waiting(*python(f"{files}; file = open('db/lock', 'r+'); {LOCKS['flock']}; WAIT"), cwd=ws.path):
        assert paths(ws.json("undo", status=3)["conflicts"]) == ["db/tables/a"]


@as_root
def test_a_holder_in_a_container_is_named(ws):
    ws.sh("echo 0 >index")
    ws.mount().turn("echo 1 >index")
    with waiting("unshare", "--pid", "--fork", *locking("record"), cwd=ws.path) as container:
        (pid,) = ws.sh(f"pgrep -P {container.pid}").split()
        assert f"(pid {pid})" in ws.json("undo", status=3)["conflicts"][0]["reason"]


@as_root
@pytest.mark.parametrize("lock", ["record", "flock"])
def test_a_cowfs_in_a_container_finds_a_lock_taken_outside_it(ws, lock):
    ws.sh("echo 0 >index")
    subprocess.run(["mount", "--bind", "--make-shared", ws.root, ws.root], check=True)
    container = ("unshare", "--pid", "--fork", "--mount-proc", "--propagation", "unchanged", "bash", "-ec")
    script = f"""cowfs() {{ {COWFS} -C {ws.path} "$@"; }}
        cowfs mount >&2; cowfs run -- sh -c 'echo 1 >{ws.path}/index'; echo ready; read -r _
        for attempt in locked free; do cowfs undo >&2 && echo 0 || echo $?; read -r _ || :; done
        cowfs unmount >&2"""
    try:
        with waiting(*container, script, cwd="/") as inside, waiting(*locking(lock), cwd=ws.path):
            print(file=inside.stdin, flush=True)
            assert inside.stdout.readline() == "3\n"
        assert inside.said == "0"
    finally:
        subprocess.run(["umount", "--lazy", ws.root], check=True)


@pytest.mark.parametrize("link", [":", "ln app twin", "ln app $OUT/twin"])
def test_a_running_program_keeps_its_old_file(both, link):
    ws = both
    ws.sh(f"cp /bin/true app; {link}")
    ws.mount().turn("cp /bin/bash app")
    with waiting("./app", "-c", "echo ready; read -r _; printf %05d $((6 * 7))", cwd=ws.path) as program:
        report = ws.json("undo", status=4 if "OUT" in link else 0)
    assert program.said == "00042" and paths(report["left"]) == ["app"] * ("OUT" in link)
    ws.sh("cmp app /bin/true; [ ! -e twin ] || [ twin -ef app ]")
    done(ws.client.redo())
    ws.sh("cmp app /bin/bash")


def test_a_program_that_is_not_running_goes_back_under_all_its_names(ws):
    ws.sh("cp /bin/true app; ln app $OUT/twin")
    done(ws.client.undo(ws.mount().turn("cp /bin/bash app")))
    ws.sh("cmp app /bin/true; cmp $OUT/twin /bin/true")


def test_a_loaded_library_keeps_its_old_file(ws):
    ws.sh('for n in 1 2; do echo "int answer() { return $n; }" | cc -shared -fPIC -xc -o $OUT/$n.so -; done')
    ws.sh("cp $OUT/1.so lib.so")
    ws.mount().turn("cp $OUT/2.so lib.so")
    command = python("library = ctypes.CDLL('./lib.so'); WAIT; print(library.answer())")
    with waiting(*command, cwd=ws.path) as earlier:
        done(ws.client.undo())
        with waiting(*command, cwd=ws.path) as later:
            pass
    assert (earlier.said, later.said) == ("2", "1")


def test_a_running_script_keeps_its_old_file(ws):
    ws.sh("seq 100 >job")
    ws.mount().turn("printf '#!/bin/bash\\necho ready; head -1\\necho finished\\n' >job")
    with waiting("bash", "job", cwd=ws.path) as script:
        done(ws.client.undo())
    assert script.said == "finished"
