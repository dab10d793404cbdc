"""`enable` under a real systemd, as a user other than root."""

import json
import shlex

import pytest
from container.engine import BASE, IMAGE, build_image, podman
from workspaces import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NAME = "cowfs-systemd"
CONTAINERFILE = f"""
FROM {BASE}
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    dbus fuse3 libpam-systemd python3 systemd && useradd --create-home --shell /bin/bash --uid 1000 dev
COPY --from={IMAGE} /opt/cowfs /opt/cowfs
# Between two sessions the user's manager stays, as it does while a desktop is open.
RUN echo UserStopDelaySec=infinity >>/etc/systemd/logind.conf
RUN ln -s /opt/cowfs/bin/cowfs /usr/local/bin/cowfs
CMD ["/lib/systemd/systemd"]
"""
PROJECT = '/home/dev/it\'s 100% "$HOME" é\\n'


@pytest.fixture
def machine(tmp_path):
    build_image()
    (tmp_path / "Containerfile").write_text(CONTAINERFILE)
    flags = ["--layers", "--pull-never", "--isolation=chroot", "--network=host"]
    podman("build", *flags, "-t", NAME, tmp_path, timeout=900)
    fuse = ["--device=/dev/fuse", "--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined"]
    podman("run", "--detach", "--replace", f"--name={NAME}", "--systemd=always", *fuse, NAME)
    try:
        eventually(lambda: as_root("systemctl is-active systemd-logind", status=None) == "active", 120)
        as_root("chmod 666 /dev/fuse")  # This container's own node, as udev would leave it.
        yield
    finally:
        podman("rm", "--force", "--time=0", NAME)


def as_root(script, status=0):
    return podman("exec", NAME, "sh", "-c", script, status=status).stdout.strip()


def logged_in(script, status=0):
    """In a login session, which starts the user's manager if there is none."""
    line = f"project={shlex.quote(PROJECT)}; set -e; {script}"
    return podman("exec", NAME, "runuser", "--login", "dev", "-c", line, status=status).stdout.strip()


def is_mounted():
    return "fuse.cowfs" in as_root("cat /proc/self/mounts")


def log_out():
    as_root("systemctl stop user@1000.service")


def test_a_project_is_mounted_from_each_login_until_it_is_disabled(machine):
    said = json.loads(
        logged_in('mkdir "$project"; echo a >"$project/f"; cowfs enable "$project" --keep-turns 7 --json')
    )
    assert said["warnings"] == []
    assert said["unit"] in as_root(f"cat /proc/{said['pid']}/cgroup")
    logged_in('cd "$project"; cowfs run -- rm f')

    as_root(f"kill -9 {said['pid']}")
    status = json.loads(logged_in('cd "$project"; ls; cowfs status --check --json'))
    assert status["pid"] != said["pid"]
    assert logged_in(f"systemctl --user is-active {said['unit']}") == "active"

    log_out()
    assert not is_mounted()
    as_root("loginctl terminate-user dev", status=None)
    eventually(lambda: "dev" not in as_root("loginctl list-users"), 60)
    status = json.loads(logged_in('cd "$project"; cowfs status --check --json'))
    assert status["warnings"] == [] and status["settings"]["keep_turns"] == 7
    assert logged_in('cd "$project"; cowfs undo >/dev/null; cat f') == "a"

    logged_in('cowfs disable "$project"')
    assert not is_mounted()
    assert "cowfs" not in logged_in("find .config/systemd; systemctl --user list-units --all --type=service")
