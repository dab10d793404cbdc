"""Each way to install gives a working, accelerated cowfs outside the checkout."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.packaging.installing import QUICK_COMPILER, install, require_working, run, sdist_of, wheel_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cowfs-tests"
NEWEST = ["python=3.15.1", "libfuse3=3.18.2"]


def require_working_without_the_accelerator(program, ws):
    status = json.loads(run(program, "mount", "--json", ws.path))
    assert not status["accelerated"]
    assert "C extension is not built" in status["warnings"][0]
    run(program, "run", "--", "rm", "a", cwd=ws.path)
    run(program, "undo", cwd=ws.path)
    assert (ws / "a").read_text() == "before\n2\nmine\n"


@pytest.mark.parametrize("kind", ["sdist", "wheel", "git"])
def test_pip(source, ws, kind):
    [documented] = re.findall(
        r'pip install ("[^"]*git\+file:[^"]*")', (source / "docs/install.md").read_text()
    )
    requirement = {"sdist": sdist_of(source), "wheel": f"{wheel_of(source)}[mcp,ui]", "git": documented}[kind]
    install(sys.executable, "-m", "venv", ws.out / "venv")
    pip = f"{ws.out}/venv/bin/pip install --no-compile"
    install("sh", "-c", f"{pip} {requirement}", cwd=source)
    require_working(ws.out / "venv/bin/cowfs", ws)
    if kind == "sdist":
        install("sh", "-c", f"{pip} --force-reinstall --no-deps --no-cache-dir {requirement}", CC="false")
        require_working_without_the_accelerator(ws.out / "venv/bin/cowfs", ws)
    if kind == "wheel":
        imports = (
            "import cowfs, importlib, pkgutil\nfor found in pkgutil.walk_packages(cowfs.__path__, 'cowfs.'):"
        )
        run(
            ws.out / "venv/bin/python",
            "-c",
            f"{imports} '__main__' in found.name or importlib.import_module(found.name)",
        )


def test_uv_tool(source, ws):
    places = {"UV_TOOL_DIR": ws.out / "uv", "UV_TOOL_BIN_DIR": ws.out / "bin"}
    flags = [f"--python={sys.executable}", f"--find-links={source}/dist"]  # for pyfuse3, which is built there
    install(sys.executable, "-m", "uv", "tool", "install", *flags, source, **places)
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
        **QUICK_COMPILER,
    }
    install(ws.out / "venv/bin/pip", "install", "--no-compile", f"{sdist_of(source)}[mcp,ui]", **building)
    assert require_working(ws.out / "venv/bin/cowfs", ws) == f"{prefix}/lib/libfuse3.so.3.18.2"
    install(ws.out / "venv/bin/pip", "install", "--force-reinstall", "--no-deps", wheel_of(source))
    require_working(ws.out / "venv/bin/cowfs", ws)
