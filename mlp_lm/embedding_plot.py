"""The labelled plot of an embedding table: a dot for every token, and a label for as many as fit."""

import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lm_core.data.spelling import escape
from mlp_lm.embeddings import Projection

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CREATOR = "Drawn by octavo embeddings"
FORMATS = (".png", ".svg", ".pdf")
MAX_LABELS = 250
LONGEST_LABEL = 18

# From Okabe and Ito's colours, which stay distinct with any common colour blindness.
KINDS = {
    "vowel": "#d55e00",
    "other letter": "#0072b2",
    "word": "#0072b2",
    "start of a word": "#0072b2",
    "rest of a word": "#009e73",
    "number": "#cc79a7",
    "other": "#666666",
}
VOWELS = "aeiouæøœаеиоуыэюяієαεηιουω"  # noqa: RUF001
SIDES = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)]


@dataclass(frozen=True, kw_only=True)
class PlotOptions:
    dims: tuple[int, int] | None = None
    """Two dimensions to plot, from 0. By default a table wider than two is projected on its principal components."""
    count: int = 10
    """Neighbours per token."""
    max_labels: int = MAX_LABELS
    """The most tokens that the plot names."""


def kind(label: str, has_words: bool) -> str:
    text = label.removeprefix("␣")
    if not text.isalpha():
        return "number" if text.isdigit() else "other"
    if has_words:
        return "start of a word" if text != label else "rest of a word"
    if len(text) > 1:
        return "word"
    return "vowel" if unicodedata.normalize("NFD", text.lower().replace("й", "j"))[0] in VOWELS else "other letter"


def draw(
    projection: Projection, labels: list[str], title: str, marked: Sequence[int] = (), max_labels: int = MAX_LABELS
) -> "Figure":
    """`marked` tokens are circled, and labelled first."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.colors import to_rgba_array
    from matplotlib.figure import Figure

    points, is_small = projection.points, len(labels) <= 128
    figure = Figure((8, 6.4) if is_small else (12, 9), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot(xlabel=projection.axes[0], ylabel=projection.axes[1])
    has_words = any(label[0] == "␣" and label[1:].isalpha() for label in labels if label)
    kinds = np.array([kind(label, has_words) for label in labels])
    if (kinds == "word").any():
        kinds[np.isin(kinds, ["vowel", "other letter"])] = "word"
    size, colours = 40 if is_small else 12, to_rgba_array(list(KINDS.values()))[[*map(list(KINDS).index, kinds)], :3]
    # A large vocabulary's dots are pale, so that labels stay legible, and rasterized, so that an SVG stays small.
    fill = colours if is_small else 1 - 0.22 * (1 - colours)
    axes.scatter(points[::-1, 0], points[::-1, 1], size, fill[::-1], linewidths=0, rasterized=not is_small)
    for name, colour in KINDS.items():
        if name in kinds:
            axes.scatter([], [], 40, colour, linewidths=0, label=name)
    axes.scatter(
        points[list(marked), 0], points[list(marked), 1], 2.5 * size, facecolors="none", edgecolors="black", zorder=3
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(0.07)
    figure.legend(loc="outside lower center", ncols=len(KINDS), frameon=False, handletextpad=0)

    # Learned vocabularies list frequent tokens first, after an alphabet of which much is never seen.
    by_frequency = sorted(range(len(labels)), key=lambda token: len(labels[token]) < 2 or "\\x" in labels[token])
    # One token per grid cell comes first. Otherwise outliers, which a reader asks about, would go unnamed.
    cells = (np.floor((points - points.min(axis=0)) / (np.ptp(points, axis=0) + 1e-30) * 15) @ (16, 1))[by_frequency]
    one_per_cell = [by_frequency[index] for index in np.sort(np.unique(cells, return_index=True)[1])]
    order = list(dict.fromkeys([*marked, *one_per_cell, *by_frequency]))[: 3 * max_labels]
    families, (title, *texts) = _fonts_for([title, *(_shorten(labels[token]) for token in order)])
    heading = axes.set_title(title, loc="left", family=families, parse_math=False)
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    figure.set_layout_engine("none")

    placer = LabelPlacer(axes, points if is_small else points[list(marked)])
    labelled: list[int] = []
    for token, text in zip(order, texts, strict=True):
        if len(labelled) == max_labels:
            break
        is_marked = token in marked
        style = {"family": families, "size": 13 if is_small else 9, "color": 0.8 * colours[token]}
        style |= {"color": "black", "weight": "bold"} if is_marked else {}
        if is_small or is_marked:
            labelled += [token] * placer.place(points[token], text, (5, 14, 26, 44), style)
        elif not placer.is_covered(points[token]) and placer.place(points[token], text, (2.5,), style):
            labelled.append(token)
    if not is_small:
        axes.scatter(points[labelled, 0], points[labelled, 1], size, colours[labelled], linewidths=0)
    heading.set_text(f"{title}: {len(labels):,} tokens" + f", {len(labelled)} labelled" * (len(labelled) < len(labels)))
    return figure


class LabelPlacer:
    """Puts each label beside its dot, where it covers no earlier label and no labelled dot."""

    def __init__(self, axes: "Axes", dots: np.ndarray) -> None:
        self.axes, self.pixels_per_point = axes, axes.figure.dpi / 72
        axes.autoscale_view()
        axes.set_autoscale_on(False)
        centres = axes.transData.transform(dots)
        self.taken = np.hstack([centres - 3 * self.pixels_per_point, centres + 3 * self.pixels_per_point])

    def is_covered(self, point: np.ndarray) -> bool:
        return self._overlaps(self.axes.transData.transform(point), 2 * self.pixels_per_point)

    def place(self, point: np.ndarray, text: str, gaps: Iterable[float], style: dict[str, Any]) -> bool:
        """Tries each side at each gap, in points. A label past the first gap gets a line to its dot."""
        axes, dot, to_data = self.axes, self.axes.transData.transform(point), self.axes.transData.inverted().transform
        label = axes.text(point[0], point[1], text, ha="center", va="center", parse_math=False, zorder=4, **style)
        half = np.array(label.get_window_extent().size) / 2 + 1
        for (attempt, gap), side in itertools.product(enumerate(gaps), np.array(SIDES)):
            corner = dot + side / np.linalg.norm(side) * gap * self.pixels_per_point
            centre = corner + side * half
            is_inside = (centre - half > axes.bbox.min).all() and (centre + half < axes.bbox.max).all()
            if is_inside and not self._overlaps(centre, half):
                label.set_position(tuple(to_data(centre)))
                if attempt:
                    axes.plot(*to_data([dot, corner]).T, color="#999999", linewidth=0.6)
                self.taken = np.vstack([self.taken, [*centre - half, *centre + half], [*dot - 3, *dot + 3]])
                return True
        label.remove()
        return False

    def _overlaps(self, centre: np.ndarray, half: np.ndarray | float) -> bool:
        return bool(((centre - half < self.taken[:, 2:]) & (centre + half > self.taken[:, :2])).all(axis=1).any())


def render(figure: "Figure", suffix: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix.removeprefix("."), dpi="figure", metadata={"Creator": CREATOR})
    return buffer.getvalue()


def _shorten(label: str) -> str:
    label = re.sub(r"(\D)\1{4,}", lambda run: f"{run[1]}\N{MULTIPLICATION SIGN}{len(run[0])}", label)
    return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"


def _fonts_for(texts: list[str]) -> tuple[list[str], list[str]]:
    """Installed fonts that cover the texts, and the texts with an escape for each character that none can draw."""
    from matplotlib import font_manager

    families: list[str] = []
    missing = set("".join(texts))
    regular = {font.name for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)}
    for family in ["DejaVu Sans", *sorted(name for name in regular if not name.startswith(("Last", "cm")))]:
        if missing:
            font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
            covered = {char for char in missing if font.get_char_index(ord(char))}
            families, missing = families + [family] * bool(covered), missing - covered
    return families, [text.translate({ord(char): escape(char) for char in missing}) for text in texts]
