import subprocess
from pathlib import Path

import pytest

from bench.results import Results

BENCH = Path(__file__).parents[2] / "scripts/bench"


@pytest.mark.slow
def test_the_command_measures_every_filesystem_in_both_modes(root):
    flags = ["--rows=write-4k,processes", "--repeats=1", f"--disk={root}", f"--out={root / 'out'}"]
    subprocess.run([BENCH, *flags], check=True)
    results = Results.load(root / "out/results.json")
    for mode in ("tmpfs", "disk"):
        measured = {one.contender for one in results.series if (one.measure, one.mode) == ("write-4k", mode)}
        assert measured == {"cowfs", "plain", "bindfs", "fuse-overlayfs"}
        assert results.find("write-4k", mode, "small", "cowfs").requests["write"] > 0
        assert results.find("hook", mode, "small", "cowfs").median > 0
    assert [path.name for path in root.iterdir()] == ["out"]
