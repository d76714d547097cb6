"""`octavo.evaluate`"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_core.data.config import DataConfig, Format, parse_path
from lm_core.data.prepare import open_unsplit
from lm_core.data.store import Corpus, Split
from lm_core.errors import UserError, require, suggest
from lm_core.inference.scoring import Score, score_split
from lm_core.model import NO_DOMAIN
from lm_core.runs.corpus import run_corpus
from lm_core.storage.paths import PathLike
from octavo.baselines import fit_ngram, score_with_ngram
from octavo.loading import as_model
from octavo.model import Model


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    data: str | Path | None = None
    """A file, folder, glob or prepared corpus to score."""
    format: Format | None = None
    """How --data is read; by default by its extension, or else as the run's corpus was."""
    field: str | None = None
    """The field or column of --data that holds the text."""
    encoding: str | None = None
    """The character encoding of --data."""
    ngram: int | None = None
    """Score a Kneser-Ney n-gram of this order, counted from the run's training split."""
    ngram_weight: float = 1.0
    """Below 1, the n-gram is mixed with the model at this weight."""
    batch_size: int | None = None
    """Windows scored at once. It does not change the result."""

    def validate(self) -> None:
        require(
            self.data is not None or not (self.format or self.field or self.encoding),
            "--format, --field and --encoding say how to read --data. Pass that too, or leave them out.",
        )
        require(0 < self.ngram_weight <= 1, f"ngram_weight must be above 0 and at most 1, not {self.ngram_weight}.")
        require(self.ngram is not None or self.ngram_weight == 1, "ngram_weight needs ngram: the n-gram's order.")


def evaluate(
    model: Model | PathLike,
    split: str | Sequence[str] | None = None,
    *,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    **eval_options: Any,
) -> dict[str, Score]:
    """Scores every token of the named splits once; by default of all that the run's corpus has.

    Takes the fields of `EvalOptions`: `data`, `format`, `field`, `encoding`, `ngram`, `ngram_weight` and `batch_size`.
    The score of `data` has the key "data". A mixture also has a key for each source, such as "validation/code".
    """
    options = EvalOptions(**eval_options)
    options.validate()
    model = as_model(model)
    corpus = run_corpus(model.run) if split or options.data is None else None
    text = None
    if options.data is not None:
        reading = {"format": options.format, "field": options.field, "encoding": options.encoding}
        text = open_text(model, os.fspath(options.data), **reading)

    scorer: Callable[..., Score] = score_split
    if options.ngram is not None:
        ngram = fit_ngram(corpus or run_corpus(model.run), options.ngram)
        scorer = functools.partial(score_with_ngram, ngram, options.ngram_weight)
    score = functools.partial(scorer, model, batch_size=options.batch_size, on_progress=on_progress)

    scores: dict[str, Score] = {}
    if corpus:
        for name in _split_names(corpus, split):
            parts = {
                f"{name}/{label}": score(source.splits[name], domain=domain)
                for domain, (label, source) in enumerate(corpus.sources.items())
                if name in source.splits
            }
            scores |= {name: Score.total(parts.values())} | (parts if len(corpus.sources) > 1 else {})
    if text:
        scores["data"] = score(text, domain=NO_DOMAIN)
    return scores


def open_text(model: Model, entry: str, **given: Any) -> Split:
    """All the text of `PATH,field=KEY,...`, read as its own settings say, or else as `given`, or else as the run's."""
    settings = {name: value for name, value in given.items() if value is not None}
    settings |= {"path": entry} if os.path.exists(entry) else parse_path(entry)
    path = settings.pop("path")
    config = model.run.config.data if model.run else DataConfig(path=path)
    if "format" not in settings:
        is_other_kind = ".txt" in path.lower() and config.format not in ("text", "list")
        settings |= {"format": "text" if is_other_kind else None, "force_format": False}
    fresh = {"revision": DataConfig.revision, "include": DataConfig.include, "quoting": DataConfig.quoting}
    try:
        return open_unsplit(config.reading(path, **fresh | settings), model.tokenizer.upgraded())
    except UserError as error:
        hint = "Here the path takes such settings at its end: --data=PATH,field=KEY,format=list,include=text"
        raise UserError(f"{error}\n{hint}" if " --" in str(error) else str(error)) from error


def _split_names(corpus: Corpus, split: str | Sequence[str] | None) -> Sequence[str]:
    known = list(dict.fromkeys(name for source in corpus.sources.values() for name in source.splits))
    names = [split] if isinstance(split, str) else split or known
    for name in names:
        require(name in known, f"This run's corpus has no split {name!r}. {suggest(name, known)}")
    return names
