"""`octavo.routing_report`, `octavo.plot_embeddings` and `octavo.neighbours`"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lm_core.data.config import Format, parse_source
from lm_core.data.prepare import find_cached, open_unsplit
from lm_core.data.store import is_prepared, read_corpus
from lm_core.errors import UserError, require
from lm_core.paths import PathLike
from lm_core.runs.folder import Run
from mlp_lm import embedding_plot
from mlp_lm.embeddings import Embeddings, Neighbour
from moe_lm.analysis import Domain, ReportOptions, RoutingReport, report_routing
from moe_lm.analysis.page import GENERATOR
from octavo.evaluation import data_config, run_corpus
from octavo.model import Model, load
from octavo.outputs import OutputFile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tokens = str | int | Sequence[str | int]


def routing_report(
    model: Model | PathLike,
    data: Mapping[str, PathLike] | None = None,
    *,
    out: PathLike | None = None,
    title: str | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> RoutingReport:
    """What each expert is used for, on `data` (a path for each domain's name) or on the run's validation text.

    With `out`, it writes the page. Takes `layers`, `max_tokens`, `excerpt_tokens` and `batch_size`.
    """
    settings = ReportOptions(**options)
    page = None if out is None else OutputFile(out, "index.html", (".html", ".htm"), GENERATOR)
    model, title = _open(model, title)
    settings.shown_layers(model.config)  # A wrong model or layer is refused before any text is read.
    domains = _read_domains(model, data) if data else _validation_domains(model)
    report = report_routing(model, domains, settings, on_progress)
    if page:
        page.write(report.html(title).encode(errors="replace"))
    return report


def neighbours(model: Model | PathLike, tokens: Tokens, *, count: int = 10) -> dict[str, list[Neighbour]]:
    """For each token, given as text or as an id, the `count` others whose embeddings point most nearly its way."""
    embeddings = Embeddings(_open(model)[0])
    return {embeddings.labels[token]: embeddings.nearest(token, count) for token in _find(embeddings, tokens)}


def plot_embeddings(
    model: Model | PathLike,
    out: PathLike | None = None,
    *,
    dims: Sequence[int] | None = None,
    near: Tokens = (),
    count: int = 10,
    max_labels: int = embedding_plot.MAX_LABELS,
    title: str | None = None,
) -> "Figure":
    """Plots two `dims` of the embeddings, or their principal components, and marks `near` with its neighbours."""
    require(max_labels >= 0, f"max_labels must be 0 or more, not {max_labels}.")
    file = None if out is None else OutputFile(out, "embeddings.png", embedding_plot.FORMATS, embedding_plot.CREATOR)
    model, title = _open(model, title)
    embeddings = Embeddings(model)
    marked = _find(embeddings, near)
    marked += [neighbour.id for token in marked for neighbour in embeddings.nearest(token, count)]
    figure = embedding_plot.draw(embeddings.project(dims), embeddings.labels, title, marked, max_labels)
    if file:
        file.write(embedding_plot.render(figure, file.suffix))
    return figure


def _open(model: Model | PathLike, title: str | None = None) -> tuple[Model, str]:
    """The model and its name. Reports get shared, so the name leaves out the rest of the path."""
    if isinstance(model, Model):
        return model, title or (model.run.folder.name if model.run else "the model")
    return load(model), title or model_name(model)


def model_name(model: PathLike) -> str:
    return os.path.basename(os.path.abspath(model))


def _find(embeddings: Embeddings, tokens: Tokens) -> list[int]:
    tokens = [tokens] if isinstance(tokens, str | int) else tokens
    return [id_ for token in tokens for id_ in embeddings.find(token)]


def _read_domains(model: Model, data: Mapping[str, PathLike]) -> dict[str, Domain]:
    """A domain named as a source of the run's mixture is read as that source was, and the router is told its id."""
    sources, domains = _mixture_sources(model.run) if model.run else {}, {}
    for name, entry in data.items():
        settings = sources.get(name, {}) | parse_source(f"domain={os.fspath(entry)}")[1]
        path, field, encoding = settings["path"], settings.get("field"), settings.get("encoding")
        try:
            config = data_config(model.run, path, cast(Format | None, settings.get("format")))
            split = open_unsplit(config.reading(path, field=field, encoding=encoding), model.tokenizer)
        except UserError as error:
            hint = "Here a path may end in ,field=KEY or ,format=list or ,encoding=NAME."
            raise UserError(f"Domain {name!r}: {error}\n{hint}") from error
        domains[name] = Domain(split, list(sources).index(name)) if name in sources else Domain(split)
    return domains


def _mixture_sources(run: Run) -> dict[str, dict[str, str]]:
    """Each source's own settings, by name, in the order of their ids."""
    data = run.config.data
    if data.is_mixture:
        return dict(map(parse_source, data.paths))
    corpus = read_corpus(Path(data.paths[0])) if is_prepared(data.paths[0]) else find_cached(run.corpus_fingerprint)
    return {name: {} for name in corpus.sources} if corpus else {}


def _validation_domains(model: Model) -> dict[str, Domain]:
    require(model.run, "A Hugging Face model brings no text of its own. Pass some as --data NAME=PATH NAME=PATH.")
    sources = run_corpus(model.run).sources
    return {
        name if len(sources) > 1 else "validation": Domain(source.splits["validation"], number)
        for number, (name, source) in enumerate(sources.items())
        if "validation" in source.splits
    }
