"""`octavo.routing_report`"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lm_core.data.config import PATH_SETTINGS, parse_source
from lm_core.data.prepare import find_cached
from lm_core.data.store import is_prepared, read_corpus
from lm_core.errors import UserError, require
from lm_core.runs.corpus import run_corpus
from lm_core.runs.folder import Run
from lm_core.storage.paths import PathLike
from moe_lm.analysis import Domain, ReportOptions, RoutingReport, report_routing
from moe_lm.analysis.page import GENERATOR
from octavo.evaluation import open_text
from octavo.loading import open_with_title
from octavo.model import Model
from octavo.outputs import OutputFile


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
    model, title = open_with_title(model, title)
    settings.shown_layers(model.config)  # A wrong model or layer is refused before any text is read.
    domains = _read_domains(model, data) if data else _validation_domains(model)
    report = report_routing(model, domains, settings, on_progress)
    if page:
        page.write(report.html(title).encode(errors="replace"))
    return report


def _read_domains(model: Model, data: Mapping[str, PathLike]) -> dict[str, Domain]:
    """A domain named as a source of the run's mixture is read as that source was, and the router is told its id."""
    sources, domains = _mixture_sources(model.run) if model.run else {}, {}
    for name, entry in data.items():
        reading = {key: value for key, value in sources.get(name, {}).items() if key not in PATH_SETTINGS}
        try:
            split = open_text(model, os.fspath(entry), **reading)
        except UserError as error:
            raise UserError(f"Domain {name!r}: {error}") from error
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
