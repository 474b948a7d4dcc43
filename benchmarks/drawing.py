"""Draws a row of panels as a PNG file that remembers what it shows."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

_GROUP_HEIGHT = 0.82


class Series(NamedTuple):
    label: str
    colour: str


@dataclass(frozen=True)
class Bars:
    title: str
    points: dict[Series, dict[str, float]]

    def draw(self, axes: Axes) -> None:
        groups = list(dict.fromkeys(group for values in self.points.values() for group in values))
        height = _GROUP_HEIGHT / len(self.points)
        for number, (series, values) in enumerate(self.points.items()):
            places = [groups.index(group) + (number - (len(self.points) - 1) / 2) * height for group in values]
            bars = axes.barh(places, list(values.values()), height, color=series.colour, label=series.label)
            axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        axes.set_yticks(range(len(groups)), groups)
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)


@dataclass(frozen=True)
class Lines:
    title: str
    points: dict[Series, dict[int, float]]
    x_label: str
    y_label: str
    log_x: bool = False
    log_y: bool = False

    def draw(self, axes: Axes) -> None:
        for series, values in self.points.items():
            xs = sorted(values)
            axes.plot(xs, [values[x] for x in xs], "o-", markersize=4, color=series.colour, label=series.label)
        if self.log_x:
            axes.set_xscale("log", base=8)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if self.log_y:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(bottom=0)
        for axis, label in (axes.xaxis, self.x_label), (axes.yaxis, self.y_label):
            axis.set_major_formatter("{x:,g}")
            axis.set_label_text(label)
        axes.grid(color="#eeeeee")


@dataclass(frozen=True)
class Chart:
    title: str
    panels: list[Bars | Lines]

    def save(self, path: Path) -> None:
        figure = Figure(figsize=(12, 4.6), layout="constrained")
        for number, panel in enumerate(self.panels, 1):
            axes = figure.add_subplot(1, len(self.panels), number)
            panel.draw(axes)
            axes.set_title(panel.title, fontsize=11)
            axes.spines[["top", "right"]].set_visible(False)
            if isinstance(panel, Lines):
                axes.legend(frameon=False, fontsize=9)
        if isinstance(self.panels[-1], Bars):  # bars leave no room inside, so they share the last one's legend
            figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle(self.title)
        figure.savefig(path, dpi=110, metadata={"Comment": self._digest()})

    def is_saved(self, path: Path) -> bool:
        """By the digest, since pixels differ between versions of matplotlib."""
        return path.exists() and self._digest().encode() in path.read_bytes()

    def _digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()
