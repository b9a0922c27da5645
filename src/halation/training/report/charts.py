"""Curves and bars as inline SVG."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from halation.training.report.history import Curve
from halation.training.report.markup import Html, join, tag

_MOST_POINTS = 300
_MOST_DOTS = 30
_COLOURS = 4
_LOG_ABOVE = 30  # the ratio of the largest value to the smallest
_RIGHT, _TOP, _BOTTOM = 18, 10, 24  # the margins around a plot
_DIGIT_WIDTH = 7


class _Axis(NamedTuple):
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    def fraction(self, values: np.ndarray) -> np.ndarray:
        scale: Callable = np.log if self.is_log else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))


def number(value: float) -> str:
    for size, suffix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e18:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def percent(value: float) -> str:
    return f"{100 * value:.3g}%"


def line_chart(
    title: str, curves: Mapping[str, Curve], last_step: int, *, wide: bool = False, is_share: bool = False
) -> Html:
    width, height = (520, 290) if wide else (330, 170)
    label = percent if is_share else number
    across = _Axis(0, end := max(last_step, 1), _ticks(0, end, max(_spacing(end, 6 if wide else 4), 1)))
    low, high = min(c.values.min() for c in curves.values()), max(c.values.max() for c in curves.values())
    up = _value_axis(min(low, 0) if is_share else low, high, 6 if wide else 4)
    left = _DIGIT_WIDTH * (1 + max(4, *(len(label(tick)) for tick in up.ticks)))

    def x(steps: np.ndarray) -> np.ndarray:
        return (left + across.fraction(steps) * (width - left - _RIGHT)).round(1)

    def y(values: np.ndarray) -> np.ndarray:
        return (height - _BOTTOM - up.fraction(values) * (height - _TOP - _BOTTOM)).round(1)

    marks, legend = [], []
    for tick, at in zip(up.ticks, y(np.array(up.ticks)), strict=True):
        marks.append(tag("line", x1=left, x2=width - _RIGHT, y1=at, y2=at))
        marks.append(tag("text", label(tick), x=left - _DIGIT_WIDTH, y=at, dy=4, text_anchor="end"))
    for tick, at in zip(across.ticks, x(np.array(across.ticks)), strict=True):
        marks.append(tag("text", number(tick), x=at, y=height - 5, text_anchor="middle"))
    for index, (key, curve) in enumerate(curves.items()):
        steps, means, least, most = _thinned(curve)
        colour, shapes = f"c{index % _COLOURS}", [tag("polyline", points=_points(x(steps), y(means)))]
        if len(steps) < len(curve.steps):
            outline = x(np.concatenate([steps, steps[::-1]])), y(np.concatenate([least, most[::-1]]))
            shapes.append(tag("polygon", points=_points(*outline)))
        for step, value in zip(steps, means, strict=True) if len(steps) <= _MOST_DOTS else ():
            hint = tag("title", f"{key} is {label(value)} at step {step:,.0f}")
            shapes.append(tag("circle", hint, cx=x(step), cy=y(value), r=2.5))
        marks.append(tag("g", *shapes, class_=colour))
        name = join(tag("i", class_=colour), key, " ") if key != title else ""
        legend.append(tag("span", name, tag("b", label(curve.values[-1]))))
    heading = tag("h3", title, tag("small", " log scale") if up.is_log else "")
    plot = tag("svg", *marks, viewBox=f"0 0 {width} {height}", role="img", aria_label=f"{title}, by step")
    return tag("figure", tag("figcaption", heading, *legend), plot, class_="card chart")


def share_bars(amounts: Mapping[str, float]) -> Html:
    """Each one's share of the sum, the largest first."""
    total, rows = sum(amounts.values()), []
    for name, amount in sorted(amounts.items(), key=lambda item: -item[1]):
        share = f"{amount / total:.1%}"
        bar = tag("svg", tag("rect", width=share, height="100%", rx=3), class_="c0", aria_hidden="true")
        rows += [tag("span", name), bar, tag("b", share)]
    return tag("div", *rows, class_="card bars")


def _thinned(curve: Curve) -> tuple[np.ndarray, ...]:
    """Steps and means of runs of points, with each run's least and greatest value so that a spike still shows."""
    bounds = np.linspace(0, len(curve.steps), min(len(curve.steps), _MOST_POINTS) + 1).round().astype(int)
    starts, counts = bounds[:-1], np.diff(bounds)
    means = (np.add.reduceat(column, starts) / counts for column in curve)
    return *means, np.minimum.reduceat(curve.values, starts), np.maximum.reduceat(curve.values, starts)


def _value_axis(low: float, high: float, most_ticks: int) -> _Axis:
    if low > 1e-100 and high > _LOG_ABOVE * low:
        first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
        powers = range(first - 1, last + 1, (last - first) // most_ticks + 1)
        multiples = (1, 3) if last - first < 2 else (1,)
        ticks = [multiple * 10.0**power for power in powers for multiple in multiples]
        return _Axis(low, high, [tick for tick in ticks if low <= tick <= high], is_log=True)
    least_span = max(abs(low), abs(high)) / 50  # Labels have four digits, and must differ.
    if high - low <= max(least_span, 1e-100):
        margin = least_span / 2 if least_span > 1e-100 else 1
        low, high = low - margin, high + margin
    spacing = _spacing(high - low, most_ticks)
    low, high = math.floor(low / spacing) * spacing, math.ceil(high / spacing) * spacing
    return _Axis(low, high, _ticks(low, high, spacing))


def _spacing(span: float, most_ticks: int) -> float:
    power = 10.0 ** math.floor(math.log10(span / most_ticks))
    return next(multiple * power for multiple in (1, 2, 5, 10, 20) if multiple * power * most_ticks >= span)


def _ticks(low: float, high: float, spacing: float) -> list[float]:
    return [count * spacing for count in range(round(low / spacing), math.floor(high / spacing + 1e-6) + 1)]


def _points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in zip(xs, ys, strict=True))
