"""The plot of a comparison: by default, loss against active parameters, with dense and sparse models apart."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from lm_core.errors import require, suggest
from octavo.comparison.rows import Row
from octavo.comparison.table import metric_names, setting_names
from octavo.sweeps.names import short_keys

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's.
MARKERS = "osD^vPX*"
MAX_SERIES = 12


@dataclass(frozen=True, kw_only=True)
class PlotAxes:
    x: str = "active_parameters"
    """The plot's horizontal axis: also total_parameters, seconds, any metric, or a setting such as model.context."""
    y: str | None = None
    """The plot's metric, such as test/loss. By default, the one that ranks the rows."""


class _Point(NamedTuple):
    x: float
    row: Row


def plot(rows: Sequence[Row], y: str | None = PlotAxes.y, x: str = PlotAxes.x) -> "Figure":
    from matplotlib import ticker
    from matplotlib.figure import Figure

    metrics, y = metric_names(rows), y or rows[0].ranked_by
    require(metrics, "No run has finished, so there is nothing to plot.")
    require(y in metrics, f"No finished run has the metric {y!r}. {suggest(y, metrics)}")
    points = [_Point(at, row) for row in rows if y in row.metrics and (at := _numbers(row).get(x)) is not None]
    known = dict.fromkeys(name for row in rows for name in _numbers(row))
    require(points, f"These runs have no number {x!r} to plot against. {suggest(x, known)}")

    figure = Figure(figsize=(7, 4.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    for index, (name, series) in enumerate(sorted(_series(points, x).items())):
        _draw(axes, name, series, y, COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)])
    if any(point.row.count("diverged") for point in points):
        axes.plot([], [], "o", color="grey", markerfacecolor="white", label="some seeds diverged")
    if y.endswith("accuracy") and (chance := points[0].row.metrics.get(f"{y.rpartition('/')[0]}/chance")):
        axes.axhline(chance.mean, color="grey", linestyle=":", label="chance")

    low, high = min(point.x for point in points), max(point.x for point in points)
    if low > 0 and high / low > 4:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if high >= 1000 else ticker.FormatStrFormatter("%g"))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_xlabel(_title(x), parse_math=False)
    axes.set_ylabel(_title(y), parse_math=False)
    if any(len(point.row.seeds) > 1 for point in points):
        axes.set_title("Mean and standard deviation over seeds", loc="left", fontsize=9, color="dimgrey")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    for text in figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)
    return figure


def _title(name: str) -> str:
    if name == "seconds":
        return "seconds of training"
    return name.replace("/", " ").replace("_", " ") + (" (nats per token)" if name.endswith("loss") else "")


def _numbers(row: Row) -> dict[str, float]:
    settings = {name: value for name, value in row.settings.items() if type(value) in (int, float)}
    sizes = {"active_parameters": row.active_parameters, "total_parameters": row.total_parameters}
    return sizes | settings | {name: spread.mean for name, spread in row.metrics.items()}


def _series(points: list[_Point], x: str) -> dict[str, list[_Point]]:
    """Splits the points into dense and sparse, by model and router, and then by settings until no two overlap."""
    names = [name for name in setting_names([point.row for point in points]) if name != x]

    def split(by: list[str]) -> dict[str, list[_Point]]:
        series: dict[str, list[_Point]] = {}
        for point in sorted(points, key=lambda point: point.x):
            series.setdefault(_series_name(point.row, by), []).append(point)
        return series

    def overlaps(by: list[str]) -> int:
        """How many points share nearly the same x within a series. Where x is a noisy metric, size counts instead."""
        places = (
            sorted(point.row.active_parameters if x in point.row.metrics else point.x for point in series)
            for series in split(by).values()
        )
        closeness = 0 if x in points[0].row.settings else 0.05
        return sum(math.isclose(a, b, rel_tol=closeness) for series in places for a, b in itertools.pairwise(series))

    by = [name for name in names if name in ("model", "model.router")]
    while overlaps(by) and (others := [name for name in names if name not in by]):
        best = min(others, key=lambda name: (overlaps([*by, name]), len(split([*by, name]))))
        if overlaps([*by, best]) == overlaps(by) or len(split([*by, best])) > MAX_SERIES:
            break
        by.append(best)
    return split(by)


def _series_name(row: Row, by: list[str]) -> str:
    is_sparse = row.active_parameters < row.total_parameters
    unused = ("model.router", "model.top_k") if row.settings.get("model.num_experts") == 1 else ()
    names = [name for name in by if name in row.settings and not name.startswith(unused)]
    parts = (f"{short}={row.settings[name]}" for name, short in short_keys(names).items())
    return ", ".join(["sparse" if is_sparse else "dense", *parts])


def _draw(axes: "Axes", name: str, points: list[_Point], y: str, colour: str, marker: str) -> None:
    xs, spreads = [point.x for point in points], [point.row.metrics[y] for point in points]
    means = [spread.mean for spread in spreads]
    style: dict[str, Any] = {"color": colour, "marker": marker}
    line = "-" if len(set(xs)) == len(xs) else ""
    axes.plot(xs, means, linestyle=line, label=textwrap.fill(name, 44, max_lines=3), **style)
    lows, highs = ([spread.mean + sign * (spread.std or 0) for spread in spreads] for sign in (-1, 1))
    axes.vlines(xs, lows, highs, color=colour)
    for point, mean in zip(points, means, strict=True):
        if point.row.count("diverged"):
            axes.plot(point.x, mean, markerfacecolor="white", zorder=3, **style)
