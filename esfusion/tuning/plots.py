"""Small SVG plots, side by side."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from esfusion.tuning.latency import Shape, shape_of
from esfusion.tuning.study import AUTO, Choice, Study
from esfusion.tuning.tune import Outcome

_WIDTH, _HEIGHT, _LEFT, _TOP = 340, 260, 70, 40


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""  # a point with one stands out


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    points: Sequence[Point]
    diagonal: bool = False  # then both axes run from 0 to 1


def tuning_panels(study: Study, outcome: Outcome, times: Mapping[Shape, float]) -> list[Panel]:
    """Plots each of the fixed settings on all queries, with `auto` and the cross-validated choice marked."""
    everyone = np.arange(len(study.recordings))
    scored = [
        (each, study.score(Choice(each), everyone).mean(), "auto" if each == AUTO else "")
        for each in (AUTO, *study.grid())
    ]
    # A leg that is switched off would squeeze the rest into a line.
    scored = [each for each in scored if each[1] >= scored[0][1] - 0.03]
    scored += [
        (outcome.choice.settings, attempt.score[0], "tuned")
        for attempt in outcome.attempts[1:]
        if attempt.name == outcome.name
    ]
    quality = f"nDCG@{study.cutoff}"
    return [
        Panel(
            "Quality against depth", "Depth", quality, [Point(shape_of(each)[0], y, name) for each, y, name in scored]
        ),
        Panel(
            "Quality against latency",
            "Median ms",
            quality,
            [Point(times[shape_of(each)], y, name) for each, y, name in scored],
        ),
    ]


def svg(panels: Sequence[Panel]) -> bytes:
    step = _WIDTH + _LEFT + 60
    drawn = "".join(
        f'<g transform="translate({_LEFT + n * step},{_TOP})">{_panel(each)}</g>' for n, each in enumerate(panels)
    )
    size = f'width="{step * len(panels)}" height="{_HEIGHT + _TOP + 55}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        f'<rect width="100%" height="100%" fill="white"/>{drawn}</svg>\n'
    ).encode()


def _panel(panel: Panel) -> str:
    low, high = min(point.y for point in panel.points), max(point.y for point in panel.points)
    margin = (high - low) / 12 or 0.01
    right, low, high = (
        (1.0, 0.0, 1.0)
        if panel.diagonal
        else (1.2 * max(point.x for point in panel.points), low - margin, high + margin)
    )
    parts = [
        f'<text y="-14" font-weight="bold">{escape(panel.title)}</text>',
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 40}" text-anchor="middle">{escape(panel.x_label)}</text>',
        f'<text transform="rotate(-90)" x="{-_HEIGHT / 2}" y="-52" text-anchor="middle">{escape(panel.y_label)}</text>',
    ]
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = share * _WIDTH, (1 - share) * _HEIGHT
        parts += [
            f'<path d="M0 {y}H{_WIDTH}M{x} 0V{_HEIGHT}" stroke="#e3e6ea"/>',
            f'<text x="-6" y="{y + 4}" text-anchor="end">{low + share * (high - low):.3f}</text>',
            f'<text x="{x}" y="{_HEIGHT + 18}" text-anchor="middle">{share * right:.3g}</text>',
        ]
    if panel.diagonal:
        parts.append(f'<path d="M0 {_HEIGHT}L{_WIDTH} 0" stroke="#9aa4af" stroke-dasharray="4"/>')
    for point in sorted(panel.points, key=lambda point: bool(point.label)):
        x, y = point.x / right * _WIDTH, (high - point.y) / (high - low) * _HEIGHT
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{"#1f6feb" if point.label else "#b8c0c8"}"/>')
        parts.append(f'<text x="{x + 8:.1f}" y="{y + 4:.1f}">{escape(point.label)}</text>')
    return "".join(parts)
