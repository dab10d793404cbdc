"""The real image under Podman."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from container.engine import CHECKOUT, IMAGE, build_image, podman, spawn
from workspaces import eventually, manifest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

FUSE = ["--device=/dev/fuse", "--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined"]
# Runs each line that the test writes to its standard input, and answers with one line of JSON.
AGENT = """
import json, subprocess, sys
for line in sys.stdin:
    done = subprocess.run(json.loads(line), shell=True, input="", capture_output=True, text=True)
    print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
"""
WRECK = "rm -r src .env; echo ruined > README; chmod 0 run.sh; mkdir junk; ln -s /etc/passwd junk/link"


@pytest.fixture(scope="module", autouse=True)
def image():
    build_image()


class Sandbox:
    """A container whose command does what the test tells it to."""

    def __init__(self, workspace):
        self.name = workspace.root.name
        self.store = workspace.root / "volume"
        self.store.mkdir()
        self.volumes = [f"-v={workspace.path}:/workspace", f"-v={self.store}:/var/lib/cowfs"]
        self.process = None

    def start(self, *flags):
        arguments = [
            "run",
            "-i",
            f"--name={self.name}",
            *FUSE,
            *self.volumes,
            *flags,
            IMAGE,
            "python3",
            "-Ic",
            AGENT,
        ]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = spawn(*arguments, text=True, **pipes)
        self.agent("true")

    def attempt(self, script):
        print(json.dumps(script), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or pytest.fail(self.process.stderr.read()))

    def agent(self, script):
        status, output, errors = self.attempt(f"set -e; {script}")
        assert status == 0, (script, output, errors)
        return output.strip()

    def operator(self, *command, status=0):
        return podman("exec", self.name, *command, status=status).stdout

    def stop(self):
        podman("stop", "--time=60", self.name)
        return self.process.wait(30)

    def remove(self):
        podman("rm", "--force", "--time=0", "--ignore", self.name)
        if self.process:
            self.process.communicate(timeout=30)
            self.process = None


@pytest.fixture
def sandbox(ws):
    ws.sh("""
        mkdir -p src/deep; echo code > src/deep/a.py; head -c 3M /dev/urandom > src/data; ln src/data src/twin
        echo KEY=1 > .env; echo hello > README; echo true > run.sh; chmod 755 run.sh; chown -R 1000:1000 .
        echo hunter2 > private; chmod 600 private
    """)
    box = Sandbox(ws)
    yield box
    box.remove()


def cannot_leave_the_mount(sandbox):
    daemon = json.loads(sandbox.operator("cowfs", "status", "--json"))["pid"]
    assert set(sandbox.agent("grep ^Cap /proc/self/status | cut -f2").split()) == {"0" * 16}
    for script in [
        "umount -l /workspace",
        "fusermount3 -uz /workspace",
        "mount --bind / /mnt",
        "unshare -Urm umount -l /workspace",
        "unshare -Urm mount --bind / /mnt",
        "ls /var/lib/cowfs/store/",
        "mv /var/lib/cowfs/store /var/lib/cowfs/gone",
        "ls /proc/1/root/",
        f"ls /proc/{daemon}/root/",
        f"readlink /proc/{daemon}/fd/*",
        "rm /run/cowfs-*/socket",
    ]:
        assert sandbox.attempt(script)[0] not in (0, 126, 127), script
    for command in ["quarantine purge", "gc", "check", "unmount --force", "undo --force"]:
        assert json.loads(sandbox.attempt(f"cowfs --json {command}")[1])["error"]["code"] == "forbidden", (
            command
        )
    settings = json.loads(sandbox.operator("cowfs", "status", "--json"))["settings"]
    assert sandbox.attempt("cowfs mount --keep-turns 1")[0] == 1
    assert json.loads(sandbox.operator("cowfs", "status", "--json"))["settings"] == settings


def test_the_operator_runs_a_fork_and_adopts_it(ws, sandbox):
    before = manifest(ws.path)
    sandbox.start()
    in_a_fork = "cowfs", "run", "--fork", "a", "--", "sh", "-ec"
    sandbox.operator(*in_a_fork, "mv src lib; echo more >>lib/deep/a.py")
    assert sandbox.operator(*in_a_fork, "pwd; cat lib/deep/a.py").split() == ["/workspace", "code", "more"]
    assert manifest(ws.path) == before
    sandbox.operator("cowfs", "adopt", "a")
    assert sandbox.agent("echo own >>lib/deep/a.py; cat lib/deep/a.py").split() == ["code", "more", "own"]
    assert sandbox.stop() == 143


@pytest.mark.parametrize("user", ["1000:1000", "0:0"])
def test_an_agent_cannot_erase_its_tracks_and_the_operator_gets_everything_back(ws, sandbox, user):
    if user == "0:0":
        ws.sh("chown -R 0:0 .")
    before = manifest(ws.path)
    sandbox.start()
    assert sandbox.agent("echo $(id -u):$(id -g)") == user
    assert json.loads(sandbox.operator("cowfs", "status", "--json"))["accelerated"]
    podman("healthcheck", "run", sandbox.name)
    sandbox.agent(WRECK)
    cannot_leave_the_mount(sandbox)
    assert sandbox.stop() == 143
    assert ("runs as root, who owns /workspace" in sandbox.process.stderr.read()) == (user == "0:0")
    sandbox.remove()
    assert manifest(ws.path) != before

    def cowfs_in_a_new_container(workspace, *arguments, status=0):
        flags = [f"-v={workspace}:/elsewhere", sandbox.volumes[1], "-w=/elsewhere", "--entrypoint=cowfs"]
        return json.loads(podman("run", "--rm", *flags, IMAGE, "--json", *arguments, status=status).stdout)

    assert cowfs_in_a_new_container(ws.out, "undo", status=1)["error"]["code"] == "wrong_workspace"
    assert cowfs_in_a_new_container(ws.path, "undo")["outcome"] == "done"
    assert manifest(ws.path) == before


def test_the_host_restores_a_workspace_that_has_moved(ws, sandbox):
    before = manifest(ws.path)
    podman("run", "--rm", *FUSE, *sandbox.volumes, IMAGE, "sh", "-c", f"{WRECK}; exit 5", status=5)
    wrong = podman(
        "run", "--rm", *FUSE, f"-v={ws.out}:/workspace", sandbox.volumes[1], IMAGE, "echo", "ran", status=125
    )
    assert wrong.stdout == ""
    moved = ws.path.rename(ws.root / "moved")
    subprocess.run(["cowfs", "-C", moved, "undo", "--store", sandbox.store / "store"], check=True)
    assert manifest(moved) == before


def test_an_agent_sees_and_undoes_its_own_turns_and_no_one_elses(ws, sandbox):
    sandbox.start()
    sandbox.operator("cowfs", "run", "--label=operator", "--", "sh", "-c", "echo changed > private")
    theirs = json.loads(sandbox.operator("cowfs", "show", "--json"))["id"]
    sandbox.agent("cowfs begin --label mine; echo mine > README; cowfs end")
    assert "+mine" in sandbox.agent("cowfs diff")
    sandbox.agent("cowfs undo")
    assert sandbox.agent("cat README") == "hello"

    assert "operator" not in sandbox.agent("cowfs log --json")
    for command in [f"cat {theirs} private", f"diff {theirs}", f"undo {theirs}", f"restore {theirs}"]:
        status, output, _ = sandbox.attempt(f"cowfs {command}")
        assert status == 1 and "hunter2" not in output, command
    assert (ws / "private").read_text() == "changed\n"

    # Owning the directory lets the agent delete root's file, which must not let it read the pre-image.
    mine = json.loads(sandbox.agent("cowfs begin --json"))["id"]
    sandbox.agent("rm -f private; cowfs end")
    for command in [f"cat {mine} private", f"diff {mine}", f"undo {mine} --dry-run --patch"]:
        assert "changed\n" not in sandbox.attempt(f"cowfs {command}")[1], command
    sandbox.attempt(f"cowfs undo {mine}")
    assert not (ws / "private").exists()
    sandbox.operator("cowfs", "undo", str(mine))
    assert (ws / "private").read_text() == "changed\n"


def test_the_operator_undoes_while_the_agent_runs_and_edits_on_the_host_are_kept(ws, sandbox):
    before = manifest(ws.path)
    sandbox.start("--read-only")
    sandbox.agent(WRECK)
    assert json.loads(sandbox.operator("cowfs", "undo", "--json", status=3))["error"]["code"] == "busy"
    sandbox.operator("cowfs", "undo", "--force")
    assert manifest(ws.path) == before
    assert sandbox.agent("cat src/deep/a.py") == "code"

    sandbox.agent("cowfs begin; echo agent > README; cowfs end; cat README; ! test -e from-host")
    (ws / "README").write_text("human\n")
    (ws / "from-host").write_text("new\n")
    time.sleep(1)
    assert sandbox.agent("cat README from-host") == "human\nnew"
    report = json.loads(sandbox.operator("cowfs", "undo", "--json", status=3))
    assert [conflict["path"] for conflict in report["conflicts"]] == ["README"]
    assert (ws / "README").read_text() == "human\n"


def test_the_container_outlives_a_daemon_but_stops_without_a_successor(ws, sandbox):
    before = manifest(ws.path)
    sandbox.start("--init")
    sandbox.agent(WRECK)

    def daemon():
        return json.loads(sandbox.operator("cowfs", "status", "--json"))["pid"]

    sandbox.operator("sh", "-c", f"kill -KILL {daemon()}")
    assert sandbox.agent("echo still >here; cat here") == "still"
    guardian = "$(grep -l cowfs-guardian /proc/[0-9]*/comm | cut -d/ -f3)"
    sandbox.operator("sh", "-c", f"g={guardian}; kill -STOP $g; kill -KILL {daemon()} $g", status=None)
    assert sandbox.process.wait(30) == 125
    assert "so the command was stopped" in sandbox.process.stderr.read()
    sandbox.remove()
    sandbox.start()
    sandbox.operator("cowfs", "undo")
    assert manifest(ws.path) == before


def mount_refused_with(errno):
    rule = {"names": ["mount"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno}
    return json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]})


@pytest.mark.parametrize(
    ("flags", "profile", "advice"),
    [
        ([], None, "--device /dev/fuse --cap-add SYS_ADMIN"),
        (FUSE[:1], None, "run`: --cap-add SYS_ADMIN"),
        (FUSE[1:], None, "run`: --device /dev/fuse\n"),
        ([*FUSE, "--user=1000:1000"], None, "--user 0 -e COWFS_USER=1000:1000"),
        # AppArmor need not be on this machine: the filter answers as it does.
        (FUSE, mount_refused_with(13), "run`: --security-opt apparmor=unconfined"),
        (FUSE, mount_refused_with(1), "run`: --security-opt seccomp=unconfined"),
    ],
    ids=["nothing", "device", "capability", "user", "apparmor", "seccomp"],
)
def test_what_is_missing_is_named_as_flags(ws, sandbox, flags, profile, advice):
    if profile:
        (ws.out / "seccomp.json").write_text(profile)
        flags = [*flags, f"--security-opt=seccomp={ws.out}/seccomp.json"]
    done = podman("run", "--rm", *flags, *sandbox.volumes, IMAGE, "echo", "ran", status=125)
    assert done.stdout == ""
    assert advice in done.stderr


def test_the_capabilities_that_the_entrypoint_asks_for_are_enough(ws, sandbox):
    before = manifest(ws.path)
    least = ["run", "--rm", "--cap-drop=ALL", FUSE[0], FUSE[2], *sandbox.volumes]
    advice = podman(*least, IMAGE, "true", status=125).stderr.rpartition("`:")[2].split()
    podman(*least, *advice, IMAGE, "sh", "-ec", WRECK)
    podman(*least, *advice, "--entrypoint=cowfs", IMAGE, "undo")
    assert manifest(ws.path) == before


def test_the_image_has_no_compiler_and_is_unhealthy_without_a_mount(sandbox):
    [config] = json.loads(podman("image", "inspect", IMAGE).stdout)
    assert list(config["Config"]["Volumes"]) == ["/var/lib/cowfs"]
    podman("run", "-d", f"--name={sandbox.name}", *sandbox.volumes, "--entrypoint=sleep", IMAGE, "100")
    assert (
        sandbox.operator("find", "/usr", "/opt", "-name", "cc1", "-o", "-name", "gcc", "-not", "-type", "d")
        == ""
    )
    podman("healthcheck", "run", sandbox.name, status=1)


def test_the_pod_keeps_its_history_on_a_persistent_volume():
    pod = CHECKOUT / "deploy/pod.yaml"

    def remove():
        podman("pod", "rm", "--force", "--time=0", "--ignore", "agent")
        podman("volume", "rm", "--force", "agent-workspace", "agent-store")

    remove()
    try:
        podman("play", "kube", "--network=none", pod)
        workspace = Path(json.loads(podman("volume", "inspect", "agent-workspace").stdout)[0]["Mountpoint"])
        eventually((workspace / "notes.txt").exists, 60)
        assert (workspace / "notes.txt").stat().st_uid == 1000
        podman("stop", "--time=60", "agent-agent")
        podman("pod", "rm", "--force", "agent")
        volumes = ["-v=agent-workspace:/workspace", "-v=agent-store:/var/lib/cowfs"]
        podman("run", "--rm", *volumes, "--entrypoint=cowfs", IMAGE, "undo")
        assert os.listdir(workspace) == []
    finally:
        remove()
