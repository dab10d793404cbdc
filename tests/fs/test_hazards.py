"""Unusual conditions in which data could be lost or misreported."""

import errno
import os
import resource
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import COWFS

import cowfs
from cowfs.store.environment import Environment


@pytest.mark.parametrize("access", [os.O_WRONLY, os.O_RDWR])
def test_a_descriptor_that_appends_across_a_restore_stays_at_the_end(both, access):
    whole = b"".join(b"%d\n" % number for number in range(2000))
    (both / "log").write_bytes(whole)
    both.mount().turn("echo short >log")
    # With many paths to invalidate, the kernel learns the log's new size only after the undo has returned.
    both.turn("touch {1..300}")
    fd = os.open(both / "log", access | os.O_APPEND)
    try:
        both.client.restore(1)
        os.write(fd, b"one\n")
        os.write(fd, b"two\n")
    finally:
        os.close(fd)
    assert (both.under / "log").read_bytes() == whole + b"one\ntwo\n"


@needs_root
@pytest.mark.parametrize(
    ("source", "target", "store"),
    [
        ("workspace", "out", "out/.store"),
        ("workspace/sub", "out", "out/new/store"),
        ("out", "workspace/sub", "out/store"),
    ],
)
def test_a_store_that_a_bind_mount_puts_in_the_workspace_is_refused(ws, source, target, store):
    (ws / "sub").mkdir()
    with Namespace(ws, f"mount --bind {ws.root / source} {ws.root / target}") as inside:
        said = inside.sh(f"{COWFS} mount {ws.path} --store {ws.root / store}", cwd="/", status=1)
    assert "by way of a bind mount" in said
    assert [path.name for path in (*ws.path.rglob("*"), *ws.out.rglob("*"))] == ["sub"]


def test_cowfs_works_in_a_limited_address_space(ws):
    ws.sh(f"echo a >f; ulimit -v 3000000; {COWFS} run -- rm f; {COWFS} gc; {COWFS} undo")
    assert (ws / "f").read_text() == "a\n"


def test_the_mapping_grows_to_fit_one_large_transaction(root):
    environment = Environment(str(root), sync=False)
    value = bytes(1 << 20)
    environment.write(lambda transaction: [transaction.put(b"%d" % number, value) for number in range(100)])
    assert environment.snapshot().get(b"99") == value
    environment.close()


def test_a_failed_commit_keeps_its_cause(root):
    environment = Environment(str(root))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            environment.write(lambda transaction: transaction.put(b"k", bytes(2 << 20)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    environment.write(lambda transaction: transaction.put(b"k", b"small"))
    environment.close()


DIE_WHILE_READING = """
import os, sys
from cowfs import Client
from cowfs.tree.nodes import Tree
with_access = Tree.with_access
Tree.with_access = lambda tree, node, action: with_access(tree, node, lambda: os._exit(9))
Client(sys.argv[1]).undo()
"""


@needs_root
def test_a_kill_leaves_no_temporary_chmod_behind(ws):
    ws.sh("seq 100000 >f; chmod 200 f")
    (ws.out / "die.py").write_text(DIE_WHILE_READING)
    with Namespace(ws, like_a_desktop(ws.out), prefix=as_user(ALICE)) as alice:
        subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", ws.root], check=True)
        alice.sh(f"{COWFS} run -- sh -c 'echo more >>f'")
        alice.sh(f"{sys.executable} {ws.out}/die.py {ws.path}", status=9)
        assert stat.S_IMODE((ws / "f").stat().st_mode) == 0o600
        assert "interrupted" in alice.sh(f"{COWFS} log")
        assert stat.S_IMODE((ws / "f").stat().st_mode) == 0o200
        alice.json("undo")
    assert (ws / "f").read_text().endswith("\n100000\n")


def test_a_daemon_that_is_installed_in_its_own_workspace_never_reads_it(ws):
    """The path that it imports from, and its search path for programs, both lead into the mount."""
    shutil.copytree(
        Path(cowfs.__file__).parent, ws / "lib/cowfs", ignore=shutil.ignore_patterns("__pycache__")
    )
    ws.sh("mkdir bin; printf '#!/bin/sh\\nexit 2' >bin/diff3; chmod +x bin/diff3; seq 9 >f")
    variables = f"PYTHONPATH={ws.path}/lib PATH={ws.path}/bin:$PATH"
    ws.sh(f"{variables} {sys.executable} -m cowfs mount {ws.path} --exclude '*.o'", cwd="/")
    ws.turn("sed -i s/1/agent/ f")
    ws.sh("sed -i s/9/mine/ f")
    before = ws.client.status()["requests"]
    assert "+agent" in ws.client.diff(1)["patch"]
    assert ws.client.call("tools")
    assert ws.client.undo(1, merge=True, dry_run=True)["outcome"] == "planned"
    after = ws.client.status()["requests"]
    assert [after.get(name) for name in ("lookup", "read")] == [
        before.get(name) for name in ("lookup", "read")
    ]
    assert {"lookup", "read"} <= after.keys()
    assert f"{ws.path}/lib/cowfs/fs" in Path(f"/proc/{ws.client.status()['pid']}/maps").read_text()
