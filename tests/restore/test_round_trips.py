"""Each kind of damage is undone, redone and undone again exactly. The cases share a mount for each mode."""

import pytest
from support.scenes import REPOSITORY, done, scratch_workspace
from workspaces import manifest

RENAME = (
    "python3 -c 'import ctypes, sys; a, b, flags = sys.argv[1:]; "
    "sys.exit(ctypes.CDLL(None).renameat2(-100, a.encode(), -100, b.encode(), int(flags)))'"
)
NOREPLACE, EXCHANGE = 1, 2
ODD = r"""报告 ' x' $'a\nb' $'\xff' ./-rf 'a\b' $(printf %0255d 1)"""


def python(code):
    return f"python3 -c 'import mmap, os, socket; {code}'"


CASES = {
    "shell edits": ("echo a >f; echo b >g; echo c >h", "sed -i s/a/x/ f; echo y >>g; rm h; echo z >n"),
    "truncation": (
        "seq 9999 | tee a b c >d",
        "truncate -s 10 a; truncate -s 1M b; : >c; truncate -s 1 d; seq 50 >>d",
    ),
    "a directory set aside, made again and removed": (
        "mkdir -p build/deep; echo a >build/deep/f; echo b >build/g",
        "mv build build.old; mkdir build; echo c >build/g; rm -r build.old",
    ),
    "a directory built beside the old one, which it then replaces": (
        "mkdir -p out/deep; echo a >out/deep/f; echo b >out/g; echo c >out/same; echo d >out/gone",
        "cp -a out new; echo e >new/deep/f; rm new/g new/gone; mkdir new/g; rm -r out; mv new out",
    ),
    "read-only O_TRUNC": ("echo a >f", python('os.open("f", os.O_RDONLY | os.O_TRUNC)')),
    "overlapping writes": (
        "head -c 700K /dev/urandom >f",
        "for at in 65530 0 65000 716790 900000 131071; do "
        "seq 300 | dd of=f bs=2000 seek=$at oflag=seek_bytes conv=notrunc; done",
    ),
    "write, shrink, grow, delete": (
        "head -c 300K /dev/urandom | tee f >g",
        "for n in f g; do echo x 1<>$n; truncate -s 70000 $n; truncate -s 400K $n; echo y >>$n; done; rm g",
    ),
    "empty, binary and absent": ("head -c 3M /dev/urandom >b; : >e; mkdir d", "echo x | tee b e n; rmdir d"),
    "same size and mtime": ("echo aaaa >f; cp -p f g", "echo bbbb >f; touch -r g f"),
    "odd names": (f'for n in {ODD}; do echo a >"$n"; done', "find . -type f -delete"),
    "a deep tree": ("d=$(printf %0200d/ {1..15}); mkdir -p $d; echo a >$d/f", "rm -r 0*"),
    "modes and owners": (
        "touch x k r; chmod 4755 x; chown 1234:4321 k; mkdir d s; echo a >d/a; chmod 555 d; chmod 3775 s",
        "rm x k; chmod 000 r; chown 7:7 r; chmod 755 d; rm -r d s",
    ),
    "chown drops setuid": ("echo a >x; chmod 6755 x", "chown 1234:1234 x"),
    "a setgid directory": (
        "mkdir s; chgrp 99 s; chmod 2775 s; echo a >s/f; chgrp 5 s/f",
        "rm s/f; mkdir s/d; touch s/n",
    ),
    "xattrs": (
        "touch a b c; mkdir d e; setfattr -n user.k -v old a b c d e; setfattr -n user.empty c",
        "setfattr -n user.k -v 0x00ff a; setfattr -x user.k b d; setfattr -n user.new -v 1 a d; rm -r c e",
    ),
    "symlinks": (
        "ln -s nowhere l; ln -s a m; chown -h 7:7 m; ln -s o o",
        "ln -sfn other l; rm m; ln -s . n; chown -h 8 o",
    ),
    "changes of type": (
        "mkdir d e; echo a >d/f; echo b >f; ln -s f l; mkfifo p",
        "rm -r d e f l p; echo x >d; ln -s d e; mkdir f l; echo y >f/f; echo z >p",
    ),
    "special files": (
        "mkfifo p q; mknod c c 1 3; " + python('socket.socket(socket.AF_UNIX).bind("s")'),
        "rm p c s; chmod 600 q; mkfifo new",
    ),
    "hard links": ("echo 0 >a; ln a b; ln a c", "echo 1 >>a; echo 2 >b; rm a; ln b d"),
    "a hard link's other name is never seen": ("mkdir -p x/y; echo 0 >a; ln a x/y/b", "rm a"),
    "all hard links removed": ("mkdir d; echo 0 >a; ln a d/b", "rm -r a d"),
    "a hard link broken by an editor": ("echo 0 >a; ln a b", "sed -i s/0/1/ a"),
    "replaced by its own edited link": ("echo 0 >a", "ln a b; sed -i s/0/1/ b; mv b a"),
    "one hard link removed and one moved": ("echo 0 >a; ln a b", "rm a; mkdir a; mv b a/c"),
    "edited beside a passing link": ("echo 0 >a", "echo 1 >>a; ln a b; rm b"),
    "a file moved by link and unlink": ("echo 0 >a", "ln a b; rm a; echo 1 >>b"),
    "rename over": ("echo a >a; echo b >b; mkdir d e; echo f >d/f", "mv a b; mv -T d e"),
    "names rotated": ("echo a >a; echo b >b; mkdir c", "mv a t; mv b a; mv c b; mv t c"),
    "rename flags": (
        "echo a >a; echo b >b; mkdir d; echo f >d/f",
        f"{RENAME} a d {EXCHANGE}; if {RENAME} b d {NOREPLACE}; then false; fi; {RENAME} b a/b {NOREPLACE}",
    ),
    "a directory renamed and edited": (
        "mkdir -p d/s; echo a >d/s/f; echo b >d/g",
        "echo 1 >>d/g; mv d e; echo 2 >>e/s/f; mkdir d; echo 3 >d/g",
    ),
    "parent and child change places": ("mkdir -p a/b; echo 1 >a/f; echo 2 >a/b/f", "mv a/b b; mv a b/a"),
    "moved into a new directory": ("mkdir d; echo a >d/f; echo b >g", "mkdir n; mv d g n; mv n d"),
    "moved out of a deleted directory": (
        "mkdir -p d/e; echo a >d/e/f; echo b >d/g",
        "mv d/e t; rm -r d; mv t d",
    ),
    "deleted while open": ("mkdir d; echo old >d/f", "exec 3<>d/f; rm -r d; echo new >&3"),
    "a shared mapping": (
        "head -c 64K /dev/urandom >m",
        python('m = mmap.mmap(os.open("m", os.O_RDWR), 0); m[:2] = m[-2:] = b"hi"'),
    ),
    "copy_file_range": (
        "seq 9999 >a; seq 5 999 >b",
        python('os.copy_file_range(os.open("a", os.O_RDONLY), os.open("b", os.O_WRONLY), 9000)'),
    ),
    "sqlite": (
        "sqlite3 db 'pragma journal_mode=wal; create table t(x); insert into t values(zeroblob(99999))'",
        "sqlite3 db 'delete from t; vacuum; insert into t values(1)'",
    ),
    "git clean": (
        f"echo '.env\nnotes/' >.gitignore; {REPOSITORY}; echo k >.env; mkdir notes; echo n >notes/a",
        "git clean -fdxq",
    ),
    "a whole repository": (f"echo a >f; {REPOSITORY}", "rm -rf .git f"),
    "a new repository": ("echo a >f", REPOSITORY),
}


@pytest.fixture(scope="module", params=[True, False], ids=["accelerated", "pyfuse3"])
def shared(request):
    with scratch_workspace(request.param) as ws:
        for name, (setup, _) in CASES.items():
            (ws / name).mkdir()
            ws.sh(setup, cwd=ws / name)
        yield ws.mount()


@pytest.mark.parametrize("name", CASES)
def test_round_trip(shared, name):
    def tree():
        seen = manifest(shared / name)
        assert seen == manifest(shared.under / name)
        return seen

    before = manifest(shared.under / name)
    turn = shared.turn(f'cd "{name}"; {CASES[name][1]}')
    after = tree()
    assert after != before
    assert shared.client.show(turn)["coverage"] == "full"
    for action, expected in [("undo", before), ("redo", after), ("undo", before)]:
        assert done(shared.client.call(action))["coverage"] == "full"
        assert tree() == expected, action


def test_the_store_is_sound_after_all_of_them(shared):
    assert shared.client.check()["problems"] == []
