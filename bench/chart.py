"""The ratios as an SVG: a bar from 1 × on a log scale for each, with a tick at its target."""

import math
from collections.abc import Mapping
from html import escape

from bench.results import MODES, Results
from bench.table import number
from bench.targets import Comparison, comparisons

_LABELS, _PANEL, _LINE, _TOP = 430, 290, 19, 78
_LOWEST, _HIGHEST = 0.01, 30
_COLOURS = {True: "#1f77b4", False: "#d9541e", None: "#8c959f"}
_LEGEND = {True: "target met", False: "target missed", None: "no target"}


def _x(panel: int, ratio: float) -> float:
    shown = min(max(ratio, _LOWEST), _HIGHEST)
    share = math.log(shown / _LOWEST) / math.log(_HIGHEST / _LOWEST)
    return round(_LABELS + panel * _PANEL + 15 + share * (_PANEL - 55), 1)


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _bar(panel: int, y: int, compared: Comparison) -> list[str]:
    left, right = sorted([_x(panel, 1), _x(panel, compared.figure)])
    colour = _COLOURS[compared.met]
    shapes = [
        f'<rect x="{left}" y="{y - 10}" width="{max(right - left, 1):.1f}" height="12" fill="{colour}"/>'
    ]
    if compared.limit is not None:
        tick = _x(panel, compared.limit)
        shapes.append(f'<path d="M{tick} {y - 12}v16" stroke="#1f2328" stroke-width="1.5"/>')
        right = max(right, tick)
    return [*shapes, _text(right + 5, y, number(compared.figure))]


def _label(compared: Comparison) -> str:
    return f"{compared.title} ÷ {compared.baseline_name}"


def svg(results: Results) -> str:
    panels = {
        heading: {_label(one): one for one in comparisons(results, mode) if one.baseline}
        for mode, heading in MODES.items()
    }
    return draw({heading: bars for heading, bars in panels.items() if bars})


def draw(panels: Mapping[str, Mapping[str, Comparison]]) -> str:
    """Draws one panel for each heading. Bars with the same label share a line."""
    labels = list(dict.fromkeys(label for bars in panels.values() for label in bars))
    lines = {label: _TOP + index * _LINE for index, label in enumerate(labels)}
    width, height = _LABELS + len(panels) * _PANEL, _TOP + len(lines) * _LINE
    shapes = [_text(_LABELS, y, label, "end") for label, y in lines.items()]
    shapes.append(_text(10, 20, "cowfs ÷ baseline, median. Left is better; a tick is the target."))
    for index, (met, words) in enumerate(_LEGEND.items()):
        shapes.append(f'<rect x="{10 + index * 115}" y="32" width="12" height="12" fill="{_COLOURS[met]}"/>')
        shapes.append(_text(27 + index * 115, 42, words))
    for panel, (heading, bars) in enumerate(panels.items()):
        shapes.append(_text(_x(panel, 1), 40, heading, "middle"))
        for ratio in (0.01, 0.1, 1, 10):
            shapes.append(f'<path d="M{_x(panel, ratio)} {_TOP - 14}V{height - 12}" stroke="#d0d7de"/>')
            shapes.append(_text(_x(panel, ratio), _TOP - 19, f"{ratio} ×", "middle"))
        for label, one in bars.items():
            shapes += _bar(panel, lines[label], one)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
            ' font-family="sans-serif" font-size="11.5" fill="#1f2328">',
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
