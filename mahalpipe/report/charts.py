"""The geometry of a chart: scales, ticks and SVG path data. The template draws it, and escapes
every piece of text."""

import colorsys
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mahalpipe.report.text import number
from mahalpipe.stats.arrays import Floats

INK = "#1f2933"
MUTED = "#7b8794"
BLUE = "#4477aa"
RED = "#d62728"
_PALETTE = (BLUE, "#e08214", "#228833", "#aa3377", "#33bbcc", "#8c6d31", "#7755cc", "#999922")
Span = tuple[float, float]


def class_colour(code: int) -> str:
    if code < len(_PALETTE):
        return _PALETTE[code]
    red, green, blue = colorsys.hls_to_rgb(code * 0.618034 % 1, 0.35 + 0.1 * (code % 3), 0.6)
    return f"#{int(255 * red):02x}{int(255 * green):02x}{int(255 * blue):02x}"


def shortened(name: str, limit: int = 24) -> str:
    return name if len(name) <= limit else name[: limit - 1] + "…"


def padded(low: float, high: float) -> Span:
    margin = 0.05 * (high - low) or 0.5 * abs(low) or 1.0
    return low - margin, high + margin


class Layer(NamedTuple):
    """One SVG path of a chart."""

    style: str  # dots, line, dashes or fill
    colour: str
    path: str
    opacity: float = 1.0


@dataclass
class Chart:
    """A plot with two axes, built up layer by layer."""

    x_label: str
    y_label: str
    x_span: Span
    y_span: Span
    width: int = 480
    height: int = 340
    layers: list[Layer] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)  # colour and name
    marks: list[tuple[float, str]] = field(default_factory=list)  # above the plot: x and text
    left = 64  # margins
    top = 12
    right = 16
    bottom = 44

    def __post_init__(self) -> None:
        self.x_ticks = [(float(self.x(at)), text) for at, text in _ticks(self.x_span)]
        n_steps = 6 if self.height > 200 else 4
        self.y_ticks = [(float(self.y(at)), text) for at, text in _ticks(self.y_span, n_steps)]

    def x(self, values: Floats | float) -> Any:
        """Values beyond the span land on its edge."""
        return np.interp(values, self.x_span, (self.left, self.width - self.right))

    def y(self, values: Floats | float) -> Any:
        return np.interp(values, self.y_span, (self.height - self.bottom, self.top))

    def _points(self, points: Floats) -> list[str]:
        pairs = zip(self.x(points[0]).tolist(), self.y(points[1]).tolist(), strict=True)
        return [f"{x:.1f} {y:.1f}" for x, y in pairs]

    def dots(self, points: Floats, colour: str, opacity: float = 1.0) -> None:
        if points.size:
            path = "".join(f"M{point}h0" for point in self._points(points))
            self.layers.append(Layer("dots", colour, path, opacity))

    def line(self, points: Floats, colour: str, style: str = "line") -> None:
        self.layers.append(Layer(style, colour, "M" + "L".join(self._points(points))))

    def boxes(self, corners: Floats, colour: str, opacity: float = 1.0) -> None:
        """`corners` has four rows: left, bottom, right and top."""
        x0 = self.x(corners[0])
        y0 = self.y(corners[1])
        x1 = self.x(corners[2])
        y1 = self.y(corners[3])
        boxes = zip(x0, y0, x1, y1, strict=True)
        path = "".join(f"M{a:.1f} {b:.1f}H{c:.1f}V{d:.1f}H{a:.1f}z" for a, b, c, d in boxes)
        self.layers.append(Layer("fill", colour, path, opacity))


def _ticks(span: Span, n_steps: int = 6) -> list[tuple[float, str]]:
    rough = (span[1] - span[0]) / n_steps
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    values = [step * k for k in range(math.ceil(span[0] / step), math.floor(span[1] / step) + 1)]
    texts = [number(value) if abs(value) < 1e6 else f"{value:.3g}" for value in values]
    if len(set(texts)) < len(texts):  # a narrow span far from zero
        return [(value, f"{value:.12g}") for value in values][::2]
    return list(zip(values, texts, strict=True))


class Cell(NamedTuple):
    """One square of a heatmap."""

    row: int
    column: int
    colour: str
    strength: float  # from 0 to 1
    text: str


@dataclass(frozen=True)
class Heatmap:
    """A square table of shaded cells."""

    names: list[str]  # of the rows, and of the columns
    cells: list[Cell]

    @property
    def side(self) -> float:
        return min(56.0, max(760 / len(self.names), 9.0))

    @property
    def font(self) -> float:
        return min(12.0, 0.9 * self.side)

    @property
    def margin(self) -> float:
        """Room for the longest name. Wide scripts take a full em per character."""
        ems = (sum(1.0 if ord(c) > 0x2E7F else 0.6 for c in shortened(name)) for name in self.names)
        return 10 + self.font * max(ems)
