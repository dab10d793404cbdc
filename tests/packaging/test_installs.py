"""Each way to install gives a working, accelerated cowfs outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import cowfs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CHECKOUT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cowfs-tests"
NEWEST = ["python=3.15.1", "libfuse3=3.18.2"]
# Taken before a fixture replaces HOME, so that installers keep their settings and the wheels they built.
INSTALLER_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd="/", env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


def install(*command, **variables):
    run(*command, env={**INSTALLER_ENVIRONMENT, **{name: str(value) for name, value in variables.items()}})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository whose one commit is the checkout as it is now, with a wheel built from its sdist."""
    copy = tmp_path_factory.mktemp("source")
    for name in run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    ).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    identity = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    run("sh", "-ec", f"git init -q; git add -A; git {identity} commit -qm now", cwd=copy)
    install(sys.executable, "-m", "build", copy)
    return copy


def sdist_of(source):
    return source / f"dist/cowfs-{cowfs.__version__}.tar.gz"


def wheel_of(source):
    return next(source.glob("dist/cowfs-*.whl"))


def require_working(program, ws):
    """Returns the libfuse that the daemon loaded."""
    assert run(program, "--version").split() == ["cowfs", cowfs.__version__]
    assert json.loads(run(program, "doctor", "--json"))["ok"]
    (ws.out / "completion").write_text(run(program, "completion", "bash"))
    assert "cowfs" in run("bash", "-ec", f". {ws.out}/completion; complete -p cowfs")
    (ws / "a").write_text("before\n2\n3\n")
    status = json.loads(run(program, "mount", "--json", ws.path))
    assert status["accelerated"], status["warnings"]
    loaded = Path(f"/proc/{status['pid']}/maps").read_text().split()
    run(program, "run", "--", "sh", "-c", "sed -i s/before/after/ a; mkdir d; ls", cwd=ws.path)
    assert "+after" in run(program, "diff", cwd=ws.path)
    (ws / "a").write_text("after\n2\nmine\n")
    run(program, "undo", "--merge", cwd=ws.path)
    assert {path.name: path.read_text() for path in ws.path.iterdir()} == {"a": "before\n2\nmine\n"}
    run(program, "unmount", ws.path)
    return next(word for word in loaded if "libfuse3.so" in word)


def test_the_wheel_holds_the_whole_package(source):
    package = set(run("git", "ls-files", "cowfs", cwd=source).splitlines())
    with zipfile.ZipFile(wheel_of(source)) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    assert held == package | {f"cowfs/fs/_shortcuts{sysconfig.get_config_var('EXT_SUFFIX')}"}
    assert "cowfs/py.typed" in package


@pytest.mark.parametrize("kind", ["sdist", "wheel", "git"])
def test_pip(source, ws, kind):
    requirement = {
        "sdist": sdist_of(source),
        "wheel": f"{wheel_of(source)}[mcp,ui]",
        "git": f"git+file://{source}",
    }[kind]
    install(sys.executable, "-m", "venv", ws.out / "venv")
    install(ws.out / "venv/bin/pip", "install", "--no-compile", requirement)
    require_working(ws.out / "venv/bin/cowfs", ws)
    if kind == "wheel":
        imports = (
            "import cowfs, importlib, pkgutil\nfor found in pkgutil.walk_packages(cowfs.__path__, 'cowfs.'):"
        )
        run(
            ws.out / "venv/bin/python",
            "-c",
            f"{imports} '__main__' in found.name or importlib.import_module(found.name)",
        )


def test_pipx(source, ws):
    places = {"PIPX_HOME": ws.out / "pipx", "PIPX_BIN_DIR": ws.out / "bin", "PIPX_MAN_DIR": ws.out / "man"}
    install(sys.executable, "-m", "pipx", "install", wheel_of(source), **places)
    require_working(ws.out / "bin/cowfs", ws)


def test_uv_tool(source, ws):
    places = {"UV_TOOL_DIR": ws.out / "uv", "UV_TOOL_BIN_DIR": ws.out / "bin"}
    install(sys.executable, "-m", "uv", "tool", "install", f"--python={sys.executable}", source, **places)
    require_working(ws.out / "bin/cowfs", ws)


def test_the_newest_python_and_libfuse(source, ws):
    prefix = CACHE / "-".join(NEWEST).replace("=", "-")
    if not (prefix / "bin/pip").exists():
        install("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *NEWEST, "pip")
    install(prefix / "bin/python", "-m", "venv", ws.out / "venv")
    # pip's cache does not tell apart two builds of pyfuse3 for different libfuses.
    building = {
        "PIP_CACHE_DIR": prefix / "pip-cache",
        "PKG_CONFIG_PATH": prefix / "lib/pkgconfig",
        "LDFLAGS": f"-Wl,-rpath,{prefix}/lib",
    }
    install(ws.out / "venv/bin/pip", "install", "--no-compile", f"{sdist_of(source)}[mcp,ui]", **building)
    assert require_working(ws.out / "venv/bin/cowfs", ws) == f"{prefix}/lib/libfuse3.so.3.18.2"
