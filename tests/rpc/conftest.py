import pytest
from rpc.wires import Wire


@pytest.fixture
def connect(ws):
    """Opens bare connections to the mounted `ws`."""
    wires, path = [], []

    def connect(uid=None):
        path[:] = path or [ws.client.status()["socket"]]
        wires.append(Wire(path[0], uid))
        return wires[-1]

    yield connect
    for wire in wires:
        wire.close()
