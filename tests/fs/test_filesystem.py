"""The mount is an ordinary directory to programs, and every reader sees a restore."""

import errno
import mmap
import os
import sqlite3
import subprocess
import sys
import time
import zipfile

import pytest
from support.scenes import REPOSITORY, done, kinds, texts
from workspaces import COWFS, eventually


def test_failing_calls_give_the_real_errno_and_record_nothing(both):
    both.sh("mkdir -p d/e; echo a >f; ln -s loop loop")
    both.mount()
    calls = {
        errno.ENOTEMPTY: lambda: os.rmdir(both / "d"),
        errno.EEXIST: lambda: os.setxattr(both / "f", "user.k", b"", os.XATTR_CREATE),
        errno.EISDIR: lambda: os.rename(both / "f", both / "d"),
        errno.ENAMETOOLONG: lambda: os.mkdir(both / ("x" * 256)),
        errno.ENODATA: lambda: os.removexattr(both / "f", "user.absent"),
        errno.ELOOP: lambda: os.stat(both / "loop"),
        errno.EXDEV: lambda: os.rename(both / "f", both.out / "f"),
    }
    os.setxattr(both / "f", "user.k", b"v")
    with both.client.turn() as turn:
        for number, call in calls.items():
            with pytest.raises(OSError) as caught:
                call()
            assert caught.value.errno == number
    assert kinds(both.client.show(turn["id"])) == {}
    assert os.statvfs(both.path).f_blocks == os.statvfs(both.out).f_blocks


def test_inode_numbers_are_stable(both):
    both.sh("mkdir d; echo a >d/f; ln d/f g; echo b >h")
    both.mount()
    numbers = both.sh("stat -c %i d d/f g h").split()
    assert numbers[1] == numbers[2]
    assert len(set(numbers)) == 3
    both.turn("mv d e; echo c >h")
    assert both.sh("stat -c %i e e/f g h").split() == numbers
    done(both.client.undo())
    both.unmount()
    both.mount()
    assert both.sh("stat -c %i h g d/f d").split() == numbers[::-1]


def test_a_directory_emptied_while_it_is_listed(both):
    both.sh("mkdir d; cd d; seq 700 | xargs touch")
    both.mount()
    with both.client.turn(), os.scandir(both / "d") as listing:
        for each in listing:
            os.unlink(each.path)
    assert os.listdir(both.under / "d") == []
    done(both.client.undo())
    assert len(os.listdir(both / "d")) == 700


def test_git_make_and_pip_run_on_it(both):
    both.sh(r"echo 'int main(){return 7;}' >a.c; printf 'a: a.c\n\tcc -o a a.c\n' >Makefile")
    with zipfile.ZipFile(both.out / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    before = both.mount().tree()
    both.turn(f"""{REPOSITORY}; git gc -q; git clone -q . copy; git -C copy fsck --full
        make; ./a || test $? = 7
        {sys.executable} -m pip install -q --no-index --target lib $OUT/*.whl
        test $(cd lib; {sys.executable} -c 'import tiny') = tiny""")
    done(both.client.undo())
    assert both.tree() == before


def test_a_descriptor_and_a_mapping_outlive_their_turn(both):
    both.sh(": >log; head -c 8K /dev/zero >m")
    both.mount()
    with (
        open(both / "log", "ab", 0) as log,
        open(both / "m", "r+b") as file,
        mmap.mmap(file.fileno(), 0) as view,
    ):
        for byte in (b"1", b"2", b"3"):
            with both.client.turn():
                log.write(byte)
                view[5000:5001] = byte
        for byte, text in ((b"2", b"12"), (b"1", b"1"), (b"\0", b"")):
            done(both.client.undo())
            assert (view[5000:5001], (both / "log").read_bytes()) == (byte, text)
        with both.client.turn():
            log.write(b"4")
    assert (both.under / "m").read_bytes() == bytes(8192)
    assert (both.under / "log").read_bytes() == b"4"


def test_a_dirty_page_is_a_later_edit(both):
    both.sh("echo aaaa >m")
    both.mount().turn("echo bbbb 1<>m")
    with open(both / "m", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        view[:1] = b"c"
        assert both.client.undo()["outcome"] == "conflict"
        done(both.client.undo(force=True))
        assert view[:] == b"aaaa\n"
    assert (both.under / "m").read_bytes() == b"aaaa\n"


def test_a_mapped_store_is_the_mappers_whoever_has_it_written_back(ws):
    ws.sh("echo a >m; mkfifo $OUT/stored $OUT/flushed")
    ws.mount()
    store = "import mmap; f = open('m', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 98"
    wait = f"open('{ws.out}/stored', 'w').close(); open('{ws.out}/flushed').read()"
    with subprocess.Popen([COWFS, "-C", ws.path, "run", "--", sys.executable, "-c", f"{store}; {wait}"]):
        ws.sh("cat $OUT/stored; sync m; : >$OUT/flushed")
    assert [(turn["marked"], turn["counts"]["modified"]) for turn in ws.client.log()["turns"]] == [(True, 1)]


def test_a_deleted_file_lives_on_for_its_holder(both):
    both.sh("echo old >f")
    both.mount()
    with open(both / "f", "r+b", 0) as file:
        both.turn("rm f")
        both.turn("echo other >g")
        file.write(b"new")
        os.fchmod(file.fileno(), 0o600)
        os.fsync(file.fileno())
        assert (os.pread(file.fileno(), 9, 0), os.fstat(file.fileno()).st_nlink) == (b"new\n", 0)
        done(both.client.undo(count=2))
    assert texts(both) == {"f": "old"}


def test_a_database_goes_back_once_its_connection_is_closed(both):
    both.sh("sqlite3 db 'create table t(x); insert into t values(1)'")
    database = sqlite3.connect(both.mount() / "db", isolation_level=None)
    with both.client.turn():
        database.execute("update t set x = 2")
    assert both.client.undo()["outcome"] == "conflict"
    assert database.execute("select x from t").fetchall() == [(2,)]
    database.close()
    done(both.client.undo())
    database = sqlite3.connect(both / "db")
    assert database.execute("select x from t").fetchall() == [(1,)]
    assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
    database.close()


def test_a_restore_drops_cached_misses_and_keeps_a_shell_in_place(both):
    both.sh("mkdir d; echo a >d/gone")
    both.mount().turn("rm d/gone; echo n >d/new; mv d e")
    standing = os.open(both / "e", os.O_RDONLY)
    assert (os.listdir(standing), (both / "d").exists(), (both / "e/gone").exists()) == (
        ["new"],
        False,
        False,
    )
    done(both.client.undo())
    assert (os.listdir(standing), os.stat("gone", dir_fd=standing).st_size) == (["gone"], 2)
    os.close(standing)
    assert not (both / "e").exists()


def test_changes_underneath_show_through(both):
    both.sh("mkdir d; echo aaaa >d/f; echo g >g; echo h >h; echo i >i")
    both.mount()
    assert texts(both) == {"d/f": "aaaa", "g": "g", "h": "h", "i": "i"}
    assert not (both / "d/n").exists()
    both.sh("cd $UNDER; echo bbbb >d/f; rm g; echo n >d/n; sed -i s/h/longer/ h; chmod 600 i", cwd="/")
    time.sleep(1.1)
    assert texts(both) == {"d/f": "bbbb", "d/n": "n", "h": "longer", "i": "i"}
    both.tree()


def test_watchers_hear_of_a_restore(both):
    both.sh("mkdir d; echo a >d/edited; echo b >d/deleted; echo c >d/old")
    both.mount().turn("echo x >d/edited; rm d/deleted; echo n >d/made; mv d/old d/new")
    command = ["inotifywait", "-mr", "--format", "%f %e", "-o", both.out / "heard", both.path]
    with subprocess.Popen(command, cwd="/", stderr=subprocess.PIPE) as watcher:
        try:
            assert b"Watches established.\n" in watcher.stderr
            done(both.client.undo())
            appears, vanishes = ("CREATE", "MOVED_TO"), ("DELETE", "MOVED_FROM")
            wanted = {
                "edited": ("MODIFY", *appears),
                "deleted": appears,
                "old": appears,
                "made": vanishes,
                "new": vanishes,
            }

            def all_heard():
                heard = (both.out / "heard").read_text()
                return all(any(f"{name} {event}" in heard for event in wanted[name]) for name in wanted)

            eventually(all_heard, 5)
        finally:
            watcher.terminate()
    assert [turn["id"] for turn in both.client.log()["turns"]] == [1]
    assert texts(both) == {"d/edited": "a", "d/deleted": "b", "d/old": "c"}
