"""ACLs, birth times and free space read the same through the mount as underneath it."""

import os

from fs.test_layers import workspace_on
from support.rigs import ALICE, BOB, Namespace, as_user, like_a_desktop, needs_root

pytestmark = needs_root


def test_a_default_acl_takes_the_place_of_the_umask(ws):
    ws.sh("mkdir -p {inside,outside}/{acl,plain}; setfacl -d -m g::rwx,o::rx */acl")
    make = "umask 077; for d in acl plain; do touch $d/f; mkdir $d/d; mkfifo $d/p; done; stat -c '%n %a' */*"
    expected = ws.sh(make, ws / "outside")
    assert {"acl/f 664", "plain/f 600"} <= set(expected.splitlines())
    assert ws.mount().sh(make, ws / "inside") == expected
    for directory, mode in ("acl", 0o664), ("plain", 0o600):
        before = os.umask(0o077)
        with open(os.open(ws / "inside" / directory, os.O_TMPFILE | os.O_RDWR, 0o666)) as nameless:
            os.umask(before)
            assert os.fstat(nameless.fileno()).st_mode & 0o777 == mode


def test_a_file_that_is_shared_by_an_acl_can_be_read(both):
    both.sh(f"chown -R {ALICE} {both.root}; echo shared >f; echo private >g; chmod 600 f g")
    both.sh(f"chown {BOB} f g; setfacl -m u:{ALICE}:r f")
    with Namespace(both, like_a_desktop(both.out), prefix=as_user(ALICE)) as desktop:
        desktop.mount()
        assert desktop.sh("cat f") == "shared"
        assert "Permission denied" in desktop.sh("cat g", status=1)


def test_a_disk_without_acls_lets_others_in_by_mode(root):
    with workspace_on(root, "ramfs", "echo public >f") as ws:
        assert ws.mount("--allow-other").sh(f"{' '.join(as_user(BOB))} cat f") == "public"


def test_birth_times_show_along_with_every_other_attribute(ws):
    ws.sh("mkdir d; echo a >d/f; ln -s f d/link; mknod d/null c 1 3; touch -d 1960-01-01 d/f")
    show = "stat -c '%n %w %x %y %z %i %f %h %u %g %s %b %t %T' d/f d/link d/null"
    expected = ws.sh(show)
    assert " - " not in expected
    assert ws.mount().sh(show) == expected
    with open(ws / "d/f") as file:
        born = ws.sh("stat -c %w d/f; rm d/f")
        assert ws.sh(f"stat -L -c '%w %h' /proc/{os.getpid()}/fd/{file.fileno()}") == f"{born} 0"


def test_free_space_is_that_of_the_disk_that_holds_the_file(ws):
    with Namespace(ws, f"mkdir {ws.path}/inner; mount -t tmpfs -o size=5m inner {ws.path}/inner") as space:
        space.mount()
        assert space.sh("touch inner/f; df -m --output=size inner inner/f | tail -n +2").split() == ["5", "5"]
        assert int(space.sh("df -m --output=size . | tail -1")) > 5
