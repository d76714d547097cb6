"""`octavo.plot_embeddings` and `octavo.neighbours`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lm_core.errors import require
from lm_core.storage.paths import PathLike
from mlp_lm import embedding_plot
from mlp_lm.embedding_plot import PlotOptions
from mlp_lm.embeddings import Embeddings, Neighbour
from octavo.loading import as_model, open_with_title
from octavo.model import Model
from octavo.outputs import OutputFile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tokens = str | int | Sequence[str | int]


def neighbours(
    model: Model | PathLike, tokens: Tokens, *, count: int = PlotOptions.count
) -> dict[str, list[Neighbour]]:
    """For each token, given as text or as an id, the `count` others whose embeddings point most nearly its way."""
    embeddings = Embeddings(as_model(model))
    return {embeddings.labels[token]: embeddings.nearest(token, count) for token in _find(embeddings, tokens)}


def plot_embeddings(
    model: Model | PathLike,
    out: PathLike | None = None,
    *,
    near: Tokens = (),
    title: str | None = None,
    **plot_options: Any,
) -> "Figure":
    """Plots the embeddings, and marks `near` with its neighbours. Takes `dims`, `count` and `max_labels`."""
    options = PlotOptions(**plot_options)
    require(options.max_labels >= 0, f"max_labels must be 0 or more, not {options.max_labels}.")
    file = None if out is None else OutputFile(out, "embeddings.png", embedding_plot.FORMATS, embedding_plot.CREATOR)
    model, title = open_with_title(model, title)
    embeddings = Embeddings(model)
    marked = _find(embeddings, near)
    marked += [neighbour.id for token in marked for neighbour in embeddings.nearest(token, options.count)]
    figure = embedding_plot.draw(embeddings.project(options.dims), embeddings.labels, title, marked, options.max_labels)
    if file:
        file.write(embedding_plot.render(figure, file.suffix))
    return figure


def _find(embeddings: Embeddings, tokens: Tokens) -> list[int]:
    tokens = [tokens] if isinstance(tokens, str | int) else tokens
    return [id_ for token in tokens for id_ in embeddings.find(token)]
