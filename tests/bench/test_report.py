import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import chart, manual, table
from bench.contenders import Plain, Walk
from bench.results import Results, describe_machine
from bench.targets import MEASURES, comparisons


def results_of(*series):
    results = Results()
    for measure, mode, size, contender, samples in series:
        for value in samples:
            results.add(measure, mode, size, contender, value, {"lookup": 7} if contender == "cowfs" else {})
    return results


def verdicts(results, mode="tmpfs"):
    return [(one.ours.size, one.figure, one.met) for one in comparisons(results, mode)]


def untar(mode, peers):
    peers = [("untar", mode, "small", name, [value]) for name, value in peers.items()]
    return results_of(("untar", mode, "small", "cowfs", [900, 150, 140]), *peers)


def test_a_write_is_held_against_the_faster_peer_by_medians():
    assert verdicts(untar("tmpfs", {"bindfs": 300, "fuse-overlayfs": 100})) == [("small", 1.5, False)]
    assert verdicts(untar("tmpfs", {"bindfs": 150, "fuse-overlayfs": 600})) == [("small", 1, True)]


def test_no_target_is_claimed_when_a_peer_was_left_out():
    assert verdicts(untar("tmpfs", {"bindfs": 300})) == [("small", 0.5, None)]


def test_the_disk_has_a_target_of_its_own():
    for mode, is_met in {"disk": True, "tmpfs": False}.items():
        assert verdicts(untar(mode, {"bindfs": 140, "fuse-overlayfs": 600}), mode)[0][2] == is_met


def test_the_manual_is_rewritten_only_from_results_that_have_every_line(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/performance.md"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path / name)
    page = tmp_path / "docs/performance.md"
    before = page.read_text()
    results = Results(describe_machine(tmp_path))
    for measure, mode, size, _ in manual.LINES:
        with pytest.raises(LookupError):
            manual.publish(results, tmp_path)
        assert page.read_text() == before
        is_listed_again = results.find(measure, mode, size, "cowfs") is not None
        target = MEASURES[measure].targets[is_listed_again]
        results.add(measure, mode, size, "cowfs", 777, {})
        for name in target.against:
            results.add(measure, mode, target.against_size or size, name, 111, {})
    manual.publish(results, tmp_path)
    assert page.read_text().count("| 777 ") == len(manual.LINES)
    assert page.read_text().endswith(before.partition("<!-- end -->")[2])
    assert "7.0 × a plain directory" in (tmp_path / "README.md").read_text()
    assert "npm ci" in [
        element.text for element in ElementTree.parse(tmp_path / "docs/performance.svg").iter()
    ]


def test_growth_is_held_against_cowfs_on_the_small_tree():
    results = results_of(
        ("turn", "tmpfs", "small", "shadow-git", [50]),
        *[
            ("turn", "tmpfs", size, "cowfs", [ms])
            for size, ms in {"small": 1, "large": 1.25, "aged": 2}.items()
        ],
    )
    assert verdicts(results) == [("small", 0.02, True), ("large", 1.25, True), ("aged", 2, False)]


def test_an_absolute_limit_needs_no_baseline():
    assert verdicts(results_of(("heap-idle", "tmpfs", "large", "cowfs", [61]))) == [("large", 61, False)]


def test_the_table_and_the_chart_come_from_the_saved_samples(tmp_path):
    untar("tmpfs", {"bindfs": 300, "fuse-overlayfs": 100}).save(tmp_path / "results.json")
    results = Results.load(tmp_path / "results.json")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.markdown(results).splitlines()]
    others = "bindfs 300, fuse-overlayfs 100"
    assert ["untar", "150 ms", others, "1.5 × faster FUSE peer", "≤ 1, **missed**", "3", ""] in rows
    assert ["untar", "7", "lookup 7"] in rows
    words = [element.text for element in ElementTree.fromstring(chart.svg(results))]
    assert {"untar ÷ faster FUSE peer", "1.5"} <= set(words)


def test_deferred_work_counts_in_a_total_and_is_shown():
    results = results_of(
        *[(part, "tmpfs", "small", name, [100]) for part in ("untar", "rm") for name in ("cowfs", "bindfs")],
        ("untar", "tmpfs", "small", "fuse-overlayfs", [1]),
    )
    series = results.find("rm", "tmpfs", "small", "cowfs")
    series.until_idle, series.deferred = [2500], [120]
    results.add_up("three-writes", ("untar", "rm"))
    totals = {one.contender: one.median for one in results.series if one.measure == "three-writes"}
    assert totals == {"cowfs": 320, "bindfs": 200}
    assert "2.5 s (120 ms)" in table.markdown(results)


def test_the_walk_finds_what_changed(tmp_path):
    place = Plain(tmp_path)
    place.shell("mkdir .git sub; touch kept gone sub/edited")
    walk = Walk(place)
    place.shell("rm gone; echo x > sub/edited; touch new .git/index")
    assert sorted(walk.checkpoint()) == [str(place.path / name) for name in ("gone", "new", "sub/edited")]
