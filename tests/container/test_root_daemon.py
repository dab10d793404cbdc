"""`sudo cowfs enable`: the daemon is root, and the user runs every other command without sudo."""

import json

import pytest
from container.sudo_rig import desktop  # noqa: F401
from support.rigs import ALICE, as_user, needs_root
from workspaces import kill

pytestmark = [needs_root, pytest.mark.slow, pytest.mark.timeout(400)]


def test_the_history_goes_to_root_and_back_and_the_user_needs_no_sudo_between(desktop):  # noqa: F811
    project = desktop.workspace.path
    desktop.sh("echo old >f; echo kept >g; cowfs enable; cowfs run -- rm g")
    said = json.loads(desktop.sudo("enable --keep-turns 70 --json"))
    assert "--one-file-system" in said["notes"][0]
    assert desktop.as_root(f"stat -c %u /proc/{said['pid']} {said['store']}").split() == ["0", "0"]
    assert desktop.sh("find ~/.local/state -name data.mdb") == ""
    assert desktop.sh("cowfs undo >/dev/null; cat g; stat -c %u g") == f"kept\n{ALICE}"

    before = desktop.real_files()
    desktop.sh("cowfs begin")
    desktop.as_root(f"mkdir -m 700 data; chown 999 data; {' '.join(as_user(999))} sh -c 'echo row >data/t'")
    desktop.sh("echo new >f; cowfs end")
    after = desktop.real_files()
    assert desktop.as_root("stat -c %u data/t") == "999"
    desktop.sh("cowfs undo")
    assert desktop.real_files() == before

    kill(said["pid"])
    assert desktop.sh("cowfs exec last -- cat f; cowfs export ~/archive >/dev/null") == "old"
    status = desktop.json("restart --keep-age 9d")
    assert (status["restarts"], status["settings"]["keep_turns"]) == (2, 70)

    desktop.json("unmount")
    desktop.json("redo")
    assert desktop.real_files() == after
    desktop.sh("cowfs export ~/archive; cowfs checkout last ~/copy; cowfs check; cowfs gc --all")
    listed = desktop.json("workspaces")["workspaces"]
    assert [(each["path"], each["state"]) for each in listed] == [(str(project), "unmounted")]
    desktop.sh("cowfs run -- touch by-run")
    assert not desktop.json("status")["mounted"]
    assert desktop.json("mount")["settings"]["keep_turns"] == 70
    assert json.loads(desktop.sudo("enable --json"))["restarts"] == 1  # as after an upgrade

    desktop.sh("cowfs run -- rm f")
    desktop.json("disable")
    assert desktop.as_root("ls /var/lib/cowfs-system /run/cowfs-system").split()[1:] == [
        "/var/lib/cowfs-system:",
        f"returned-to-{ALICE}",
    ]
    assert desktop.sh("cowfs undo >/dev/null; cowfs check >/dev/null; cat f") == "new"
    desktop.sh("cowfs forget .")


def test_forks_are_not_lost_on_the_way_to_root(desktop):  # noqa: F811
    desktop.sh("cowfs enable; cowfs run --fork attempt -- sh -c 'echo work >f'")
    before = desktop.json("status")["pid"]
    assert "attempt" in json.loads(desktop.sudo("enable --json", status=3))["error"]["message"]
    assert desktop.json("status")["pid"] == before
    desktop.sh("cowfs adopt attempt; cowfs discard attempt")
    desktop.sudo("enable")
    assert desktop.sh("cat f; cowfs undo >/dev/null; ls") == "work"
    desktop.json("disable")


def test_a_users_own_daemon_lets_root_in_where_fuse_conf_permits(desktop):  # noqa: F811
    mend = f"cowfs enable {desktop.workspace.path}"
    assert mend not in desktop.sh("cowfs run -- true; cowfs doctor")
    desktop.sh("touch compose.yaml")
    for command in ("run -- true", "doctor", "enable"):
        said = desktop.sh(f"cowfs {command}")
        assert "sudo " in said and mend in said, command
    desktop.as_root("true", status=1)

    desktop.as_root("echo ' user_allow_other # for Docker' >/etc/fuse.conf", cwd="/")
    desktop.json("restart")
    desktop.json("unmount")
    assert "sudo" not in desktop.sh("cowfs enable; cowfs run -- true; cowfs doctor")
    desktop.as_root("echo root >by-root")
    assert desktop.sh("cat by-root; stat -c %u by-root") == f"root\n{ALICE}"

    # What another user makes is Alice's too, so it must not be setuid.
    desktop.sh("mkdir -m 777 shared")
    desktop.as_bob("python -c 'import os; os.open(\"shared/x\", os.O_CREAT, 0o6755)'")
    assert desktop.sh("stat -c %a shared/x") == "755"
    desktop.as_bob("touch by-bob", status=1)
