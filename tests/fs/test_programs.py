"""Real programs and stress-ng run on the mount, and an undo gives back the exact tree."""

import errno
import os
import shutil
import subprocess

import pytest

from cowfs.linux import libc

MIB = 1 << 20
SEED = """mkdir -p src/deep; seq 50000 >src/a; ln src/a src/deep/b; ln -s a src/link
    setfattr -n user.a -v b src/a"""
STRESSORS = """access chdir chmod chown copy-file dentry dir dirdeep dirmany fallocate fcntl filename flock
    fpunch fsize fstat getdent hdd iomix lease link locka lockf lockofd mknod mmap msync open readahead rename
    seek symlink sync-file touch utime xattr""".split()  # noqa: SIM905
SIZES = """--copy-file-bytes 128M --fallocate-bytes 8M --hdd-bytes 8M --iomix-bytes 8M --mmap-bytes 4M
    --mmap-file --msync-bytes 4M --readahead-bytes 8M --seek-size 8M --sync-file-bytes 8M
    --dirdeep-inodes 500""".split()  # noqa: SIM905
PROGRAMS = {
    "git": """git init -q; git add .; git commit -qm one; git checkout -qb side; echo x >>src/a
        git commit -qam two; git checkout -q -; echo y >y; git add y; git commit -qm three; git rebase -q side
        echo z >>y; git stash -q; git gc -q; git worktree add -q tree side; git clone -q . copy
        git -C copy fsck --full; git stash pop -q""",
    "make": r"""echo 'int main(){return 7;}' >a.c; printf 'a: a.c\n\tcc -o a a.c\n' >Makefile
        make -j2; ./a || test $? = 7; make -q; sleep 0.02; touch a.c; if make -q; then false; fi""",
    "sqlite3": """sqlite3 db 'pragma journal_mode=wal; create table t(n)'
        for writer in 1 2 3; do
            for n in $(seq 50); do echo "insert into t values(randomblob(9000));"; done |
                sqlite3 -cmd '.timeout 60000' -cmd 'pragma mmap_size=9999999' db &
        done; wait
        test "$(sqlite3 db 'vacuum; pragma integrity_check; select count(*) from t' | xargs)" = 'ok 150'""",
    "pip": "python -m venv env; env/bin/pip list | grep pip; env/bin/pip uninstall -qy pip",
    "npm": """mkdir $OUT/p; echo '{"name":"p","version":"1.0.0","bin":"p.js"}' >$OUT/p/package.json
        printf '#!/usr/bin/env node\\nconsole.log(7)' >$OUT/p/p.js; echo {} >package.json
        export npm_config_offline=true npm_config_audit=false npm_config_update_notifier=false
        npm pack $OUT/p; npm install ./p-1.0.0.tgz; npm ci; test $(npx p) = 7""",
}


def runs_and_is_undone(workspace, script):
    workspace.sh(SEED)
    before = workspace.mount().tree(times=True)
    workspace.turn(script)
    assert workspace.client.show()["coverage"] == "full"
    after = workspace.tree()
    assert workspace.client.undo(keep_times=True)["outcome"] == "done"
    assert workspace.tree(times=True) == before
    assert workspace.client.redo()["outcome"] == "done"
    assert workspace.tree() == after
    assert workspace.client.check()["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program(both, program):
    assert shutil.which(program)
    runs_and_is_undone(both, PROGRAMS[program])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_stress_ng(both):
    both.sh(SEED)
    before = both.mount().tree(times=True)
    failed = {}
    with both.client.turn():
        both.sh("echo 1 >>src/a; mv src/deep src/moved")
        for name in STRESSORS:
            # It checks the errors of fallocate, which plain pyfuse3 lacks.
            if name == "fsize" and not both.accelerated:
                continue
            # Leftover files give the undo work to do, but `filename` checks that its own are removed.
            keep = [] if name == "filename" else ["--keep-files"]
            command = ["stress-ng", f"--{name}", "2", *SIZES, "--verify", *keep, "--timeout", "1"]
            done = subprocess.run(command, cwd=both / "src", capture_output=True, text=True, timeout=200)
            if done.returncode or "fail:" in done.stderr + done.stdout:
                failed[name] = done.stdout + done.stderr
    assert not failed, "".join(failed.values())
    assert both.client.undo(keep_times=True)["outcome"] == "done"
    assert both.tree(times=True) == before
    assert both.client.check()["ok"]


def holes(path):
    with open(path, "rb") as file:
        return os.lseek(file.fileno(), 0, os.SEEK_HOLE), os.lseek(file.fileno(), MIB, os.SEEK_DATA)


def test_fallocate_and_seeking_holes(ws):
    (ws / "f").write_bytes(os.urandom(4 * MIB))
    before = ws.mount().tree()
    with ws.client.turn(), open(ws / "f", "r+b") as file:
        libc.fallocate(file.fileno(), libc.FALLOC_PUNCH_HOLE | libc.FALLOC_KEEP_SIZE, MIB, MIB)
        assert holes(ws / "f") == holes(ws.under / "f") == (MIB, 2 * MIB)
        libc.fallocate(file.fileno(), 0, 4 * MIB, MIB)
        assert os.pread(file.fileno(), MIB, MIB) == os.pread(file.fileno(), 2 * MIB, 4 * MIB) == bytes(MIB)
    after = ws.tree()
    ws.client.undo()
    assert ws.tree() == before
    ws.client.redo()
    assert ws.tree() == after
    assert holes(ws / "f") == (MIB, 2 * MIB)


def test_plain_pyfuse3_refuses_fallocate_and_glibc_makes_up_for_it(ws):
    ws.accelerated = False
    with open(ws.mount() / "f", "wb") as file:
        with pytest.raises(OSError, match=os.strerror(errno.EOPNOTSUPP)):
            libc.fallocate(file.fileno(), 0, 0, 8192)
        os.posix_fallocate(file.fileno(), 0, 8192)
    assert (ws.under / "f").stat().st_size == 8192
