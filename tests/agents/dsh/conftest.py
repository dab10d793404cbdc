import pytest
from agents.dsh.harness import Dsh, Model, programs


@pytest.fixture
def model():
    with Model() as model:
        yield model


@pytest.fixture
def dsh(ws, model):
    """DSH with the plugin installed, and a workspace of two files that is not yet mounted."""
    (ws / "a.txt").write_text("one\n")
    (ws / "b.txt").write_text("two\n")
    dsh = Dsh(ws, model, programs())
    yield dsh
    dsh.stop()


@pytest.fixture
def chat(dsh, ws):
    """A session of `dsh web` on a mounted workspace. Any warning of the plugin fails the test."""
    ws.mount()
    yield dsh.start_web().session()
    assert "cowfs:" not in (ws.out / "dsh.log").read_text()
