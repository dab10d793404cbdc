"""What a root daemon refuses the user whom it serves."""

import dataclasses
import json
import stat

import pytest
from container.sudo_rig import desktop  # noqa: F401
from support.rigs import ALICE, needs_root

from cowfs import settings
from cowfs.capture import privileges
from cowfs.linux import served_user
from cowfs.rpc import dispatch, root_limits

slow = pytest.mark.slow, pytest.mark.timeout(400), needs_root


def marked(test):
    for mark in slow:
        test = mark(test)
    return test


def test_every_method_and_setting_has_been_reviewed_for_a_root_daemon():
    of_forks = {"fork", "fork.open", "forks", "discard", "adopt"}
    assert dispatch.METHODS.keys() - of_forks <= root_limits.REVIEWED
    names = {field.name for field in dataclasses.fields(settings.Settings)}
    assert names - settings.FOR_A_ROOT_DAEMON == {
        "store",
        "socket",
        "allow_other",
        "guest_uid",
        "adopt",
        "also",
    }


def test_a_chmod_that_a_restore_overtook_makes_no_setuid_file_of_roots(monkeypatch):
    monkeypatch.setattr(
        served_user, "user", lambda: served_user.User(ALICE, ALICE, [ALICE, 50], "alice", "/")
    )
    alice, mode = (ALICE, ALICE), stat.S_IFREG | 0o6755
    assert privileges.granted(mode, 0, 0, alice) == stat.S_IFREG | 0o755
    assert privileges.granted(mode, ALICE, 50, alice) == privileges.granted(mode, 0, 0, (0, 0)) == mode


@marked
def test_nothing_outside_the_workspace_is_reached_or_run_as_root(desktop):  # noqa: F811
    secret, project = desktop.secret, desktop.workspace.path
    (secret / "patterns").write_text("*.log\n")
    assert "does not belong to alice" in desktop.sudo(f"enable {secret.parent}/out", status=1)
    assert "not available" in desktop.sudo(f"enable --also {desktop.home}", status=1)
    desktop.sh(f"""mkdir -p ~/.config/cowfs; git init -q; git config core.excludesFile {secret}/patterns
        echo 'on_restore = ["id -u >~/ran-as"]' >~/.config/cowfs/config.toml
        echo 'store = "{desktop.home}/store"' >>~/.config/cowfs/config.toml""")
    status = json.loads(desktop.sudo("enable --json"))
    assert status["store"].startswith("/var/lib/cowfs-system/")
    assert desktop.sh("find /var/lib/cowfs-system -writable 2>/dev/null", status=None) == ""
    desktop.as_bob("cowfs log", status=1)

    desktop.sh("cowfs run -- touch a.log")
    assert [each["path"] for each in desktop.json("show --no-ignored")["changes"]] == ["a.log"]
    desktop.sh("git config core.excludesFile ~/patterns; echo '*.log' >~/patterns")
    assert desktop.json("show last --no-ignored")["changes"] == []
    assert desktop.sh("cowfs undo >/dev/null; cat ~/ran-as") == str(ALICE)

    def code(socket, method, params):
        return desktop.call(socket, method, params)["error"]["data"]["code"]

    assert code(status["socket"], "roots", {"also": [str(secret)]}) == "forbidden"
    assert code(status["socket"], "export", {"pipe": 3}) == "usage"  # a descriptor, but of no pipe
    broker = status["socket"].replace(".sock", ".broker")
    outward = {
        "also": [str(secret)],
        "store": str(secret),
        "socket": f"{secret}/s",
        "guest-uid": 5,
        "adopt": True,
    }
    for name, value in outward.items():
        assert code(status["socket"], "restart", {"flags": {name: value}}) == "forbidden"

    desktop.sh("printf '#!/bin/sh\\ntouch ~/ran\\n' >~/python; chmod +x ~/python")
    python = f"{desktop.home}/python"
    installation = {"python": python, "environment": "/", "interpreter": python, "path": []}
    order = {"installation": installation, "variables": {"COWFS_STORE": str(secret), "PYTHONPATH": "/tmp"}}
    assert "result" in desktop.call(status["socket"], "restart", order)
    desktop.sh("until cowfs status --json | grep -q '\"restarts\": *1'; do sleep 0.1; done; test ! -e ~/ran")

    desktop.json("unmount")
    assert code(broker, "mount", {"params": {"flags": {"store": str(secret)}}}) == "forbidden"
    preferences = json.dumps({"settings": {"also": [str(secret)]}})
    assert code(broker, "mount", {"preferences": preferences}) == "forbidden"
    desktop.as_root(f"mv {project} {project}.away; ln -s {secret} {project}", cwd="/")
    for method in ("mount", "status"):
        assert code(broker, method, {}) == "forbidden"
    assert [each.name for each in secret.iterdir()] == ["patterns"]


@marked
def test_a_symlink_out_of_the_workspace_is_searched_with_the_users_rights(desktop):  # noqa: F811
    desktop.sh(f"mkdir ~/mine; ln -s ~/mine mine; ln -s {desktop.secret} roots")
    desktop.sudo("enable")
    desktop.sh("cowfs begin; readlink roots; touch mine/seen")
    (desktop.secret / "hidden").touch()
    desktop.sh("cowfs end")
    shown = desktop.sh("cowfs show 1 --json")
    assert "mine/seen" in shown and "hidden" not in shown


@marked
def test_a_restore_makes_nothing_that_grants_roots_rights(desktop):  # noqa: F811
    desktop.as_root("echo x | tee setuid setgid capable given; chmod 4755 setuid given; chmod 2755 setgid")
    desktop.as_root("mknod device c 1 3; setcap cap_net_raw=p capable; mkdir -m 2775 group")
    desktop.sh("echo x >own; chmod 4755 own")
    desktop.sudo("enable")
    desktop.sh("cowfs begin")
    desktop.as_root(f"rm -r setuid setgid device capable own group; chown {ALICE} given")
    desktop.sh("cowfs end")
    report = json.loads(desktop.sh("cowfs undo --json", status=4))
    assert {each["path"] for each in report["failures"]} == {"setuid", "setgid", "device", "capable", "given"}
    modes = desktop.as_root("stat -c %a setuid setgid given own group; getcap capable; test ! -e device")
    assert modes.split() == ["755", "755", "755", "4755", "2775"]

    # Root itself, as in a container, may do all that. A restore then leaves the file's contents alone.
    desktop.sh("cowfs begin")
    desktop.as_root("echo y >setuid")
    desktop.sh("cowfs end")
    desktop.as_root("chmod 4755 setuid")
    desktop.sh("cowfs undo --force", status=4)
    assert desktop.as_root("cat setuid; stat -c %a setuid") == "y\n4755"


@marked
def test_a_python_that_the_user_can_change_is_refused(desktop):  # noqa: F811
    library = desktop.as_root("python -c 'import json; print(json.__file__)'")
    desktop.sh(f"cp {library} ~/json.py")
    desktop.as_root(f"mount --bind {desktop.home}/json.py {library}")
    assert f"run code from {library}" in desktop.sudo("enable", status=1)
    assert desktop.as_root("ls /var/lib/cowfs-system") == ""
