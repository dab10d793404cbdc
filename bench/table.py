"""The results as Markdown."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from bench.results import MODES, Results
from bench.targets import Comparison, comparisons


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def grid(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def verdict(compared: Comparison) -> str:
    if compared.limit is None:
        return ""
    return f"≤ {compared.limit:g}, {'met' if compared.met else '**missed**'}"


def _cells(results: Results, compared: Comparison) -> list[str]:
    ours, baseline = compared.ours, compared.baseline
    others = [
        f"{series.contender} {number(series.median)}"
        for series in results.series
        if (series.measure, series.mode, series.size) == (ours.measure, ours.mode, ours.size)
        and series is not ours
    ]
    return [
        compared.title,
        f"{number(ours.median)} {compared.measure.unit}",
        ", ".join(others),
        f"{number(compared.figure)} × {compared.baseline_name}" if baseline else "",
        verdict(compared),
        str(len(ours.samples)),
        f"{median(ours.until_idle) / 1000:.1f} s ({number(median(ours.deferred))} ms)"
        if ours.deferred
        else "",
    ]


def _requests(results: Results) -> list[list[str]]:
    counted = {
        compared.title: Counter(compared.ours.requests)
        for mode in reversed(MODES)
        for compared in comparisons(results, mode)
        if compared.ours.requests
    }
    return [
        [
            title,
            f"{counts.total():,}",
            ", ".join(f"{name} {count:,}" for name, count in counts.most_common(6)),
        ]
        for title, counts in counted.items()
    ]


def markdown(results: Results) -> str:
    parts = [
        "Measured with " + ", ".join(f"{name}: {value}" for name, value in results.machine.items()) + "."
    ]
    for mode, heading in MODES.items():
        if rows := [_cells(results, compared) for compared in comparisons(results, mode)]:
            parts += [
                f"### {heading}",
                grid(["Work", "cowfs", "Others", "Ratio", "Target", "Samples", "Idle after (CPU)"], rows),
            ]
    if rows := _requests(results):
        parts += ["### FUSE requests", grid(["Work", "Requests", "Most frequent"], rows)]
    return "\n\n".join(parts) + "\n"
