"""`enable` under a real systemd, as a user other than root.

The container borrows this machine's /usr and this checkout, so there is no image to build.
"""

import contextlib
import json
import shlex
import sys
from pathlib import Path

import pytest
from container.engine import CHECKOUT, bare_system, podman, prepare
from workspaces import COWFS, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PROJECT = '/home/dev/it\'s 100% "$HOME" é\\n'
# What logind and user@.service do for a login. `own` is the container's cgroup, in version 2 or 1.
LOG_IN = """
mkdir -p /run/systemd/system /run/user/1000; chown dev /run/user/1000; chmod 700 /run/user/1000
own=/sys/fs/cgroup
[ -e $own/cgroup.procs ] || own=$own/systemd$(sed -n s/.*:name=systemd://p /proc/self/cgroup)
mkdir -p $own/dev; chown -R dev $own/dev; echo $$ >$own/dev/cgroup.procs
exec setpriv --reuid=1000 --regid=1000 --clear-groups --inh-caps=-all \
  env -i HOME=/home/dev XDG_RUNTIME_DIR=/run/user/1000 /usr/lib/systemd/systemd --user >/tmp/manager.log 2>&1
"""


class Machine:
    def __init__(self, name):
        self.name = name

    def as_root(self, script, status=0):
        return podman("exec", self.name, "sh", "-c", script, status=status).stdout.strip()

    def as_user(self, script, status=0):
        variables = [
            "HOME=/home/dev",
            "XDG_RUNTIME_DIR=/run/user/1000",
            f"PATH={Path(COWFS).parent}:/usr/bin",
        ]
        user = [
            "setpriv",
            "--reuid=1000",
            "--regid=1000",
            "--clear-groups",
            "--inh-caps=-all",
            "env",
            *variables,
        ]
        line = f"project={shlex.quote(PROJECT)}; {script}"
        return podman("exec", self.name, *user, "bash", "-ec", line, status=status).stdout.strip()

    def log_in(self):
        podman("exec", "--detach", self.name, "sh", "-ec", LOG_IN)
        eventually(lambda: self.as_user("systemctl --user is-active default.target", None) == "active", 120)

    def log_out(self):
        self.as_user("systemctl --user exit")
        eventually(lambda: not self.as_root("pgrep -u dev", None), 120)

    def is_mounted(self):
        return "fuse.cowfs" in self.as_root("cat /proc/self/mounts")


@contextlib.contextmanager
def started(root, *first_process):
    borrowed = {"/usr", str(CHECKOUT), sys.prefix, sys.base_prefix}
    top = bare_system(root / "rootfs", "/home/dev", *borrowed)
    prepare(with_base=False)
    flags = ["--device=/dev/fuse", "--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined"]
    flags += [f"-v={path}:{path}:ro" for path in sorted(borrowed)]
    podman(
        "run", "--detach", f"--name={root.name}", "--systemd=always", *flags, "--rootfs", top, *first_process
    )
    try:
        machine = Machine(root.name)
        machine.as_root(
            "chown dev /home/dev; chmod 1777 /tmp; chmod 666 /dev/fuse"
        )  # The container's own node.
        yield machine
        print(machine.as_root("cat /tmp/manager.log", None))
    finally:
        podman("rm", "--force", "--time=0", root.name)


@pytest.fixture
def machine(root):
    with started(root, "bash", "-c", "sleep infinity; exit") as running:
        yield running


def test_a_project_is_mounted_from_each_login_until_it_is_disabled(machine):
    machine.log_in()
    machine.as_user('mkdir "$project"; echo a >"$project/f"')
    said = json.loads(machine.as_user('cowfs enable "$project" --keep-turns 7 --json'))
    assert said["warnings"] == []
    assert said["unit"] in machine.as_root(f"cat /proc/{said['pid']}/cgroup")
    machine.as_user('cd "$project"; cowfs run -- rm f')

    machine.as_user(f"kill -9 {said['pid']}")
    status = json.loads(machine.as_user('cd "$project"; cowfs status --check --json'))
    assert status["pid"] != said["pid"]
    assert machine.as_user(f"systemctl --user is-active {said['unit']}") == "active"

    machine.log_out()
    assert not machine.is_mounted()
    machine.log_in()
    status = json.loads(machine.as_user('cd "$project"; cowfs status --check --json'))
    assert status["warnings"] == [] and status["settings"]["keep_turns"] == 7
    assert machine.as_user('cd "$project"; cowfs undo >/dev/null; cat f') == "a"

    machine.as_user('cowfs disable "$project"')
    assert not machine.is_mounted()
    assert "cowfs" not in machine.as_user(
        "find ~/.config/systemd; systemctl --user list-units --all -t service"
    )


def test_a_project_enabled_with_sudo_is_mounted_from_each_boot(root):
    # Without the machine's own units, which /usr brings along.
    units = root / "rootfs/etc/systemd/system"
    units.mkdir(parents=True)
    for name in ("sysinit", "basic", "multi-user"):
        (units / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    for name in ("shutdown", "halt"):
        (units / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\nSuccessAction=exit-force\n")
    boot = [
        "env",
        "SYSTEMD_UNIT_PATH=/etc/systemd/system",
        "/usr/lib/systemd/systemd",
        "--unit=multi-user.target",
    ]

    def has_booted():
        return machine.as_root("systemctl is-active multi-user.target", None) == "active"

    with started(root, *boot) as machine:
        eventually(has_booted, 120)
        machine.as_user('mkdir "$project"; echo a >"$project/f"')
        enable = f"SUDO_UID=1000 {COWFS} enable {shlex.quote(PROJECT)} --keep-turns 7 --json"
        said = json.loads(machine.as_root(enable))
        assert said["warnings"] == []
        assert said["unit"] in machine.as_root(f"cat /proc/{said['pid']}/cgroup")
        machine.as_user('cd "$project"; cowfs run -- rm f')
        machine.as_root(f"systemctl stop {said['unit']}")
        assert not machine.is_mounted()

        podman("restart", "--time=0", machine.name)
        eventually(has_booted, 120)
        eventually(machine.is_mounted, 120)
        status = json.loads(machine.as_user('cd "$project"; cowfs status --check --json'))
        assert status["settings"]["keep_turns"] == 7
        assert machine.as_user('cd "$project"; cowfs undo >/dev/null; cat f') == "a"

        machine.as_user('cowfs disable "$project"')
        assert not machine.is_mounted()
        eventually(
            lambda: "cowfs" not in machine.as_root("find /etc/systemd; systemctl list-units --all"), 60
        )
