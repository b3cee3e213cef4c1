"""Labelled SVG plots.

Places are percentages of the plot and sizes are pixels, so a plot fits any screen and its text never shrinks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from esfusion.pages.page import Markup, joined, shared_style, tag

Place = tuple[float, float]
Tone = Literal["accent", "faint", "good", "bad"]
_HEIGHT = 240  # of a scatter plot's grid, in pixels
_ROW = 44  # of one estimate
_LINE = 15  # of a label
_LONGEST_LABEL = 22  # characters. The whole of a longer one is in its tooltip


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    interval: tuple[float, float] | None = None  # of y
    tone: Tone = "accent"


class Estimate(NamedTuple):
    label: str
    value: float
    low: float
    high: float
    tone: Tone = "accent"


@dataclass(frozen=True)
class Plot:
    title: str
    description: str  # for a screen reader
    height: int
    shapes: Markup

    def figure(self, note: str = "") -> Markup:
        """Returns the plot for a page, under its title and above a note on how to read it."""
        drawing = tag("svg", self.shapes, height=self.height, role="img", aria_label=self.description)
        under = tag("p", note, class_="soft") if note else None
        return tag("figure", tag("figcaption", self.title), tag("div", drawing, class_="plot"), under)


def scatter(title: str, x_label: str, y_label: str, points: Sequence[Point], guide: Sequence[Place] = ()) -> Plot:
    """Plots points, and a faint line through the places in `guide`. The x axis includes 0, and the y axis fits."""
    places = [*((point.x, point.y) for point in points), *guide]
    xs = _Axis([0, *(x for x, _ in places)])
    ys = _Axis([*(y for _, y in places), *(end for point in points for end in point.interval or ())])

    def down(y: float) -> float:
        return round((1 - ys.share(y)) * _HEIGHT, 1)

    shapes = [*_x_axis(xs, x_label, _HEIGHT), tag("text", y_label, x=-48, y=-16)]
    for tick, text in ys.ticks:
        shapes.append(tag("line", class_="grid", x1=0, x2="100%", y1=down(tick), y2=down(tick)))
        shapes.append(tag("text", text, x=-8, y=down(tick) + 4, text_anchor="end"))
    for (x1, y1), (x2, y2) in pairwise(guide):
        shapes.append(_stroke("faint", xs.across(x1), down(y1), xs.across(x2), down(y2)))
    for point in points:
        x = xs.across(point.x)
        if point.interval:
            shapes.append(_stroke(point.tone, x, down(point.interval[0]), x, down(point.interval[1])))
        shapes.append(tag("circle", class_=f"mark {point.tone}", cx=x, cy=down(point.y), r=3.5))
    shapes += _labels([(down(each.y), xs.share(each.x), each.label) for each in points if each.label])
    values = "".join(f" {each.label}: {each.y:.3g} at {each.x:.3g}." for each in points if each.label)
    return Plot(title, f"{y_label} against {x_label}.{values}", _HEIGHT, joined(shapes))


def intervals(title: str, x_label: str, estimates: Sequence[Estimate], percent: bool = False) -> Plot:
    """Plots each estimate with its interval, one under another, against a line at 0."""
    xs = _Axis([0, *(end for each in estimates for end in (each.value, each.low, each.high))], percent)
    height = _ROW * len(estimates)
    shapes = [*_x_axis(xs, x_label, height), _stroke("faint", xs.across(0), 0, xs.across(0), height)]
    for row, each in enumerate(estimates):
        y, shown = _ROW * row + 28, _short(each.label, 2 * _LONGEST_LABEL)
        shapes.append(tag("text", shown, tag("title", each.label), class_="name", x=-48, y=y - 12))
        shapes.append(_stroke(each.tone, xs.across(each.low), y, xs.across(each.high), y))
        shapes.append(tag("circle", class_=f"mark {each.tone}", cx=xs.across(each.value), cy=y, r=3.5))
    form = ".2%" if percent else ".3g"
    values = "".join(f" {e.label}: {e.value:{form}}, from {e.low:{form}} to {e.high:{form}}." for e in estimates)
    return Plot(title, f"{x_label}.{values}", height, joined(shapes))


def svg_file(plots: Sequence[Plot]) -> bytes:
    """Returns an SVG file of plots side by side."""
    width, step = 380, 480
    parts = [tag("style", shared_style())]
    for place, plot in enumerate(plots):
        parts.append(tag("text", plot.title, class_="name", font_weight="bold", x=step * place + 22, y=24))
        parts.append(tag("svg", plot.shapes, x=step * place + 70, y=64, width=width, height=plot.height))
    size = {"width": step * len(plots), "height": max(plot.height for plot in plots) + 120}
    return f"{tag('svg', *parts, xmlns='http://www.w3.org/2000/svg', **size)}\n".encode()


class _Axis:
    """A range with round ticks that holds some values. An infinite one lies at its end."""

    def __init__(self, values: Sequence[float], percent: bool = False) -> None:
        finite = [value for value in values if math.isfinite(value)] or [0]
        low, high = min(finite), max(finite)
        rough = (high - low if high - low > 1e-9 else abs(high) or 1) / 4
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step)
        ticks = [step * n for n in range(first, max(first + 1, math.ceil(high / step)) + 1)]
        digits = max(0, -math.floor(math.log10(step) + 1e-9) - 2 * percent)
        self.ticks = [(tick, f"{tick:,.{digits}{'%' if percent else 'f'}}") for tick in ticks]
        self._low, self._high = ticks[0], ticks[-1]

    def share(self, value: float) -> float:
        return min(1.0, max(0.0, (value - self._low) / (self._high - self._low)))

    def across(self, value: float) -> str:
        return f"{self.share(value):.2%}"


def _x_axis(xs: _Axis, label: str, height: int) -> Iterator[Markup]:
    for tick, text in xs.ticks:
        yield tag("line", class_="grid", x1=xs.across(tick), x2=xs.across(tick), y1=0, y2=height)
        yield tag("text", text, x=xs.across(tick), y=height + 18, text_anchor="middle")
    yield tag("text", label, x="50%", y=height + 38, text_anchor="middle")


def _stroke(tone: Tone, x1: str, y1: float, x2: str, y2: float) -> Markup:
    return tag("line", class_=f"mark {tone}", x1=x1, y1=y1, x2=x2, y2=y2)


def _labels(wanted: Sequence[tuple[float, float, str]]) -> Iterator[Markup]:
    """Puts each (y, share of the width, text) beside its point, towards the middle, and on a line of its own."""
    lowest = -math.inf
    for done, (y, share, text) in enumerate(sorted(wanted), start=1):
        room = _HEIGHT - _LINE * (len(wanted) - done)  # which leaves the later ones above the axis
        lowest = min(max(y + 4, lowest + _LINE), room)
        side = {"dx": 9} if share <= 0.5 else {"dx": -9, "text_anchor": "end"}
        shown = _short(text, _LONGEST_LABEL)
        yield tag("text", shown, tag("title", text), class_="name", x=f"{share:.2%}", y=lowest, **side)


def _short(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
