import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

import cowfs

HERE = Path(__file__).parent


@pytest.fixture
def build(root):
    """Compiles the extension with extra flags, and returns the file. A warning fails the test."""

    def compile_with(*flags):
        sources = sorted(Path(cowfs.__file__).with_name("fs").glob("shortcuts/*.c"))
        include, built = f"-I{sysconfig.get_path('include')}", root / "_shortcuts.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wall", "-Werror", include, *sources, *flags, "-o", built], check=True
        )
        return built

    return compile_with


@pytest.fixture
def declined(root, monkeypatch):
    """Puts site/ on the path of daemons. Returns a function that counts, by method, the changes of names that
    have reached a Python handler since it was last called.
    """
    log = root / "declined"
    log.touch()
    monkeypatch.setenv("PYTHONPATH", str(HERE / "site"))
    monkeypatch.setenv("SHORTCUTS_DECLINED", str(log))

    def take():
        counts = Counter(log.read_text().split())
        log.write_text("")
        return counts

    return take
