"""A daemon that is not root, and a root daemon that serves other users."""

import itertools
import os
import shlex
import stat
import subprocess

import pytest
from support.rigs import ALICE, BOB, STAFF, Namespace, as_user, like_a_desktop, needs_root, shell
from workspaces import COWFS, eventually, kill, manifest

from cowfs import CowfsError

pytestmark = needs_root

GUARDED = """
    mkdir -p ro/deep closed/deep drop; echo 1 >ro/f; echo 2 >ro/deep/f; echo 3 >closed/deep/f; echo 4 >drop/f
    echo 5 >readonly; echo 6 >writeonly; echo 7 >sealed; ln sealed twin; echo 8 >setuid; seq 900000 >big
    setfattr -n user.a -v b readonly sealed ro; ln -s f ro/link; mkfifo -m 0 ro/pipe
    chmod 444 readonly ro/f ro/deep/f; chmod 200 writeonly big; chmod 0 sealed closed/deep closed
    chmod 555 ro/deep ro; chmod 300 drop; chmod 4755 setuid"""
TURNS = [
    "rm -f readonly sealed big; echo x >writeonly; echo x >drop/f; echo y >drop/g; echo x >>setuid",
    "chmod -R u+rwx .; rm -r ./*",
    "chmod u+w ro ro/f; echo x >ro/f; touch ro/new; mv ro drop/ro; chmod 500 drop/ro; chmod 0 drop/ro/f drop",
    "mkdir -p new/er; exec 3>new/er/f; chmod 0 new/er/f new/er new; echo late >&3; mv sealed moved",
]


@pytest.fixture
def alice(both):
    with Namespace(both, like_a_desktop(both.out), prefix=as_user(ALICE)) as inside:
        subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", both.root], check=True)
        yield inside


def test_a_user_undoes_changes_to_files_that_it_may_not_read_or_write(alice, both):
    alice.sh(GUARDED)
    before = manifest(both.under, times=True)
    alice.mount()
    for script in TURNS:
        alice.sh(f"{COWFS} run -- bash -ec {shlex.quote(script)}")
        after = manifest(both.under)
        assert alice.json("undo --keep-times")["outcome"] == "done", script
        assert manifest(both.under, times=True) == before, script
        alice.json("redo")
        assert manifest(both.under) == after, script
        alice.json("undo --keep-times")
    assert alice.sh("cat sealed; cat closed/deep/f; ls drop; touch ro/x; tee readonly <ro/f", status=1)
    alice.sh(f"{COWFS} run -- bash -ec {shlex.quote(TURNS[1])}")
    alice.json("unmount")
    alice.json("undo --keep-times")
    assert manifest(both.under, times=True) == before


def test_a_users_turn_is_undone_after_a_kill(alice, both):
    alice.sh("echo 1 >f")
    alice.mount()
    alice.sh(f"{COWFS} begin; rm f")
    kill(alice.daemon)
    if not both.accelerated:
        eventually(lambda: alice.json("status")["state"] == "dead")
    alice.mount()
    assert alice.json("status")["restarts"] == both.accelerated
    alice.json("end")
    alice.json("undo")
    assert alice.sh("cat f") == "1"


def test_a_user_can_touch_and_write_a_shared_file_but_not_replace_what_it_cannot_save(alice, both):
    both.sh("echo 1 >shared; chmod 666 shared; echo secret >roots; chmod 600 roots")
    alice.mount()
    alice.sh("touch shared; echo 2 >shared")
    assert "Permission denied" in alice.sh("rm -f roots", status=1)
    assert (both.under / "roots").read_text() == "secret\n"


def test_without_allow_other_nobody_else_gets_in(ws):
    ws.mount()
    assert "Permission denied" in shell(as_user(BOB), f"ls {ws.path}", status=2)


SHARED = f"""
    chmod 1777 .; mkdir -m 2775 team; chgrp {STAFF} team; mkdir -m 777 open
    echo secret >private; chmod 600 private
    for name in write append truncate open allocate own kept; do echo 1 >$name.x; chmod 6777 $name.x; done
    chown {ALICE}:{ALICE} own.x; chmod 6777 own.x; echo 1 >acl; chmod 600 acl; setfacl -m u:{ALICE}:rw acl
    echo 1 >capable; chmod 777 capable
    setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 capable"""
AS_ALICE = f"""
    umask 027; touch file; mkdir dir team/dir; ln -s file link; mkfifo pipe; touch team/file; ln file twin
    install -m 4755 file mine; echo 2 >>acl; echo 2 >>capable; touch capable
    echo 2 1<>write.x; echo 2 >>append.x; truncate -s 1 truncate.x; : >open.x; chgrp {STAFF} own.x
    fallocate -x -l 10 allocate.x"""
AS_BOB = [
    "cat private", "cat acl", "cat file", "ls dir", "touch team/bob", "rm -f file", "mv link open",
    "chmod 777 acl", f"chown {BOB} capable", "touch -d 2001-01-01 capable", "ln private open/stolen",
    "setfattr -n user.a -v b acl", "mknod open/null c 1 3",
]  # fmt: skip


def test_a_root_daemon_treats_other_users_as_the_kernel_does(both):
    """The same commands run in a plain directory, whose outcome is the reference."""
    plain = both.out / "plain"
    plain.mkdir()
    for directory in (plain, both.path):
        both.sh(SHARED, cwd=directory)
    before = both.mount("--allow-other").tree()
    said = []
    with both.client.turn():
        for directory in (plain, both.path):
            shell(as_user(ALICE, STAFF), AS_ALICE, directory)
            shell([], "echo 2 >>kept.x", directory)
            said.append([shell(as_user(BOB), command, directory, status=None) for command in AS_BOB])
    assert said[0] == said[1]
    assert "denied" in said[1][0]
    after = both.tree()
    assert after == manifest(plain)
    assert (both / "team/file").stat()[stat.ST_UID : stat.ST_GID + 1] == (ALICE, STAFF)
    assert not (both / "open.x").stat().st_mode & 0o6000
    assert both.client.undo()["outcome"] == "done"
    assert both.tree() == before
    assert both.client.redo()["outcome"] == "done"
    assert both.tree() == after


def test_a_symlink_swapped_in_during_a_restore_sends_no_write_outside(both):
    both.sh(
        "mkdir d; cd d; for n in $(seq 400); do echo old >$n; done; cp -r . $OUT/outside; touch $OUT/file"
    )
    outside = manifest(both.out, times=True)
    both.mount().turn("cd d; rm 1*; for n in 2*; do echo new >$n; done; chmod 600 3*; touch new{1..100}")
    swap = (
        "import os, sys; from cowfs.linux.libc import renameat2\n"
        "os.symlink(sys.argv[1] + '/outside', 'dir'); os.symlink(sys.argv[1] + '/file', 'file')\n"
        "top, inner = os.open('.', os.O_PATH), os.open('d', os.O_PATH); print(flush=True)\n"
        "while True:\n"
        "    for name in (b'2', b'25', b'3', b'399'):\n"
        "        renameat2(top, b'd', top, b'dir', 2)\n"
        "        try: renameat2(inner, name, top, b'file', 2)\n"
        "        except OSError: pass\n"
    )
    python = os.path.join(os.path.dirname(COWFS), "python")
    with subprocess.Popen([python, "-c", swap, both.out], cwd=both.under, stdout=subprocess.PIPE) as swapper:
        try:
            swapper.stdout.readline()
            methods, restores = itertools.cycle(("undo", "redo")), 0
            for method in itertools.islice(methods, 200):
                try:
                    restores += bool(both.client.call(method, {"force": True})["changes"])
                except CowfsError as error:
                    assert "moved underneath" in error.message
                if restores == 4:
                    break
        finally:
            swapper.kill()
    assert restores
    assert manifest(both.out, times=True) == outside
