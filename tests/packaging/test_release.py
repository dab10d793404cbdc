"""The folder that scripts/release builds needs no compiler."""

import json
import os
import zipfile

import pytest
from container import engine

from tests.packaging.installing import install, require_working, run, wheel_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

BARE_MACHINE = """
ARG BASE
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends python3 pipx fuse3
"""


def test_the_wheel_holds_the_whole_package(source):
    package = set(run("git", "ls-files", "cowfs", cwd=source).splitlines())
    with zipfile.ZipFile(wheel_of(source)) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    assert held == package | {"cowfs/fs/_shortcuts.abi3.so"}
    assert "-cp311-abi3-manylinux" in wheel_of(source).name
    assert "cowfs/py.typed" in package


def test_pipx(source, ws):
    places = {"PIPX_HOME": ws.out / "pipx", "PIPX_BIN_DIR": ws.out / "bin", "PIPX_MAN_DIR": ws.out / "man"}
    install(source / "dist/install", PATH=os.environ["PATH"], **places)
    assert "/pyfuse3.libs/" in require_working(ws.out / "bin/cowfs", ws)


def test_a_release_installs_on_a_machine_with_no_compiler(source, ws):
    (ws.out / "Dockerfile").write_text(BARE_MACHINE)
    engine.build("localhost/cowfs-bare", ws.out)
    script = """
        if command -v cc gcc pkg-config; then exit 1; fi
        /release/install >&2; PATH=$PATH:~/.local/bin
        grep -q 'LESSER GENERAL' $(find ~/.local -path '*/pyfuse3-*/licenses/libfuse/LGPL-2.1')
        mkdir -p /project/src; echo code >/project/src/a; cd /project
        cowfs run -- sh -c 'rm -r src; cowfs status --json'
        test ! -e src; cowfs undo >&2; test "$(cat src/a)" = code
    """
    flags = ["--rm", "--network=host", "--device=/dev/fuse", "--cap-add=SYS_ADMIN", *engine.pip_settings()]
    flags += ["--security-opt=apparmor=unconfined", f"-v={source}/dist:/release:ro"]
    done = engine.podman("run", *flags, "localhost/cowfs-bare", "sh", "-ec", script, timeout=600)
    assert json.loads(done.stdout)["accelerated"]
