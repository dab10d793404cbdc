"""Real Mercurial, with both formats of its dirstate."""

import pytest
from support.scenes import done

REFRESH = "touch -d 2001-01-01 other; hg status"


@pytest.fixture(params=["no", "yes"], ids=["dirstate-v1", "dirstate-v2"])
def repository(request, ws):
    (ws.root / "home/.hgrc").write_text(
        f"[ui]\nusername = test\n[format]\nuse-dirstate-v2 = {request.param}\n"
        "[storage]\ndirstate-v2.slow-path = allow\n"
    )
    ws.sh("hg init; echo 0 | tee f >other; hg -q commit -Am start")
    return ws.mount()


@pytest.mark.parametrize("is_mounted", [True, False], ids=["mounted", "unmounted"])
def test_hg_status_is_no_change(repository, is_mounted):
    ws = repository
    turn = ws.turn("echo 1 >f; hg -q commit -m work")
    left = (ws / ".hg/dirstate").read_bytes()
    if not is_mounted:
        ws.unmount()
    ws.sh(REFRESH)
    assert (ws / ".hg/dirstate").read_bytes() != left
    done(ws.json("undo", turn))
    assert (
        ws.sh("hg -q verify; hg status; hg log -T '{desc} '; hg log -r . -T '{desc} '; cat f")
        == "start start 0"
    )


def test_a_change_to_what_is_tracked_is_a_conflict(repository):
    turn = repository.turn("echo 1 >f; hg -q commit -m work")
    repository.sh("hg forget other")
    assert [each["path"] for each in repository.json("undo", turn, status=3)["conflicts"]] == [".hg"]
