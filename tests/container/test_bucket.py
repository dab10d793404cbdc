"""The Kubernetes example's sidecar, against rclone's S3 server on loopback."""

import os
import socket
import subprocess

import pytest
from container.engine import CACHE, CHECKOUT
from workspaces import COWFS, eventually, manifest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SCRIPT = CHECKOUT / "deploy/bucket/keep-in-bucket"
PLACE = "s3:sandboxes/agent"


@pytest.fixture(scope="module")
def rclone():
    """Debian 12's is too old to serve S3."""
    prefix = CACHE.parent / "rclone"
    if not (prefix / "bin/rclone").exists():
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "rclone"], check=True
        )
    return prefix / "bin/rclone"


@pytest.fixture
def bucket(rclone, root):
    """The whole environment of a client, so that no credentials or proxy of this machine's come into it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (root / "objects/sandboxes").mkdir(parents=True)
    remote = {"TYPE": "s3", "PROVIDER": "Other", "ENDPOINT": f"http://127.0.0.1:{port}", "ENV_AUTH": "false"}
    remote |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test-secret"}
    environment = {f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()}
    environment |= {"HOME": str(root / "home"), "PATH": f"{rclone.parent}:{os.environ['PATH']}"}
    serve = [
        rclone,
        "serve",
        "s3",
        f"--addr=127.0.0.1:{port}",
        "--auth-key=test,test-secret",
        root / "objects",
    ]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(serve, env=environment) as server:
        try:
            eventually(is_listening, 60)
            yield environment
        finally:
            server.terminate()


def test_a_sandbox_that_is_rescheduled_twice_can_still_be_undone(root, bucket):
    def pod(node, *commands):
        """Runs the commands between the sidecar's start and its SIGTERM, on volumes that start empty."""
        workspace, ready = root / node / "workspace", root / node / "ready"
        workspace.mkdir(parents=True)
        environment = {**bucket, "COWFS_STORE": str(root / node / "store"), "READY": str(ready)}
        environment["HOME"] = str(root / node / "home")
        options = {"cwd": workspace, "env": environment}
        with subprocess.Popen([SCRIPT, "sidecar", PLACE], **options) as sidecar:
            try:
                eventually(lambda: ready.exists() or sidecar.poll() is not None, 120)
                for command in commands:
                    subprocess.run([COWFS, *command], check=True, **options)
            finally:
                sidecar.terminate()
        assert sidecar.returncode == 0
        return manifest(workspace)

    # Large enough for an upload in several parts.
    made = "mkdir src; seq 99999 >src/a; ln src/a b; head -c 12M /dev/urandom >blob"
    good = pod("one", ["run", "sh", "-c", made])
    wrecked = pod("two", ["run", "sh", "-c", "rm -r src blob; echo more >>b"])
    assert wrecked != good
    assert pod("three", ["undo"], ["check"]) == good
    assert len(os.listdir(root / "objects/sandboxes/agent")) == 2
