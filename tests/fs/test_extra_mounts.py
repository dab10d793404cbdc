"""`mount --also` by a user other than root, where each attached root gets an extra FUSE mount."""

import json
import sys

import pytest
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import COWFS, eventually, manifest

pytestmark = needs_root


@pytest.fixture
def alice(ws):
    ws.sh("mkdir -p ../lib/d; echo a >../lib/f; echo g >../lib/d/g; echo a >f; ln f ../lib/twin")
    with Namespace(ws, like_a_desktop(ws.out), prefix=as_user(ALICE)) as alice:
        ws.sh(f"chown -R {ALICE}:{ALICE} {ws.root}")
        yield alice


@pytest.fixture
def lib(ws):
    return ws.root / "lib"


def turn(alice, script):
    alice.sh(f"{COWFS} begin; ({script}); {COWFS} end")


def is_mounted(alice, path):
    return f" {path} " in alice.sh("cat /proc/self/mountinfo", cwd="/")


def test_every_process_is_recorded_and_sees_the_undo(alice, lib):
    before = manifest(lib)
    alice.mount(f"--also {lib}")
    assert alice.json("status")["roots"] == [{"path": str(lib), "recorded": "always"}]
    turn(alice, "cd ../lib; echo b >>f; mv f d/moved; mv d/g top; mkdir new; chmod 700 .; mv d ../workspace")
    assert alice.sh("ls ../lib").split() == ["new", "top", "twin"]
    alice.json("undo")
    assert alice.sh("cd ../lib; ls; cat f d/g; stat -c %a .").split() == ["d", "f", "twin", "a", "g", "755"]
    alice.json("unmount")
    assert not is_mounted(alice, lib)
    assert manifest(lib) == before


def test_a_store_into_a_mapping_belongs_to_its_turn(alice, lib):
    alice.mount(f"--also {lib}")
    store = "import mmap; f = open('../lib/f', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 98"
    end = f"import subprocess; subprocess.run(['{COWFS}', 'end'])"
    alice.sh(f'{COWFS} begin; {sys.executable} -c "{store}; {end}"')
    assert [each["path"] for each in alice.json("show 1")["changes"]] == ["../lib/f"]


def test_caches_follow_a_hard_link_and_an_edit_underneath(alice, lib):
    alice.mount(f"--also {lib}")
    assert alice.sh("cat f ../lib/twin ../lib/f; ls ../lib").split()[:3] == ["a"] * 3
    alice.sh("echo b >f")
    (lib / "f").write_text("c\n")
    (lib / "new").write_text("d\n")
    eventually(lambda: alice.sh("cd ../lib; cat twin f new", status=None).split() == ["b", "c", "d"])


def test_a_watcher_hears_of_an_undo(alice, lib):
    alice.mount(f"--also {lib}")
    turn(alice, "rm ../lib/f")
    watch = "inotifywait -t 20 -e create --format %f ../lib 2>&1"
    script = f"{watch} | (read; read; {COWFS} undo >/dev/null; cat)"
    assert alice.sh(script) == "f"


def test_an_extra_mount_outlives_the_daemon_and_goes_with_a_dead_mount(alice, lib):
    before = manifest(lib)
    alice.mount(f"--also {lib}")
    churn = "for n in $(seq 300); do echo $n >n$n; mv n$n d/; done"
    turn(
        alice,
        f"cd ../lib; exec 3<f; rm f; ({churn}) & kill -9 {alice.daemon}; wait $!; test $(cat <&3) = a",
    )
    assert len(list((lib / "d").iterdir())) == 301
    alice.json("restart")
    alice.json("undo")
    assert manifest(lib) == before
    alice.daemon = alice.json("status")["pid"]
    alice.kill_daemon()
    assert "not connected" in alice.sh(f"touch {lib}/n", status=1, cwd="/")
    alice.json("unmount")
    assert not is_mounted(alice, lib)


def test_an_extra_mount_in_use_stops_the_unmount(alice, lib):
    alice.mount(f"--also {lib}")
    alice.sh(f"cd {lib}; (cd /; {COWFS} unmount {alice.workspace.path}); exit $?", status=3, cwd="/")
    turn(alice, "rm ../lib/f")
    assert alice.json("undo")["counts"]["added"] == 1


def test_a_run_over_the_directory_above_shares_its_cache(alice, lib):
    alice.mount(f"--also {lib}/d")
    assert alice.sh("cat ../lib/d/g") == "g"
    alice.sh(f"{COWFS} run --also {lib} -- sh -c 'echo b >../lib/d/g; rm ../lib/f'")
    assert alice.sh("cat ../lib/d/g") == "b"
    assert sorted(each["path"] for each in alice.json("undo")["changes"]) == ["../lib/d/g", "../lib/f"]


def test_a_directory_inside_an_earlier_root(alice, lib):
    alice.sh(f"{COWFS} run --also {lib} -- rm ../lib/d/g")
    alice.mount(f"--also {lib}/d")
    alice.json("restart")
    alice.daemon = alice.json("status")["pid"]
    turn(alice, "echo n >../lib/d/n")
    alice.json("restore 1")
    assert alice.sh("ls ../lib/d") == "g"


def test_plain_pyfuse3_says_that_only_a_run_is_recorded(alice, lib):
    status = json.loads(alice.sh(f"{COWFS} mount --no-accelerator --also {lib} --json"))
    alice.daemon = status["pid"]
    assert any("only for commands that `cowfs run` starts" in each for each in status["warnings"])
