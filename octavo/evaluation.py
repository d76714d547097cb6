"""`octavo.evaluate`"""

import functools
import os
from collections.abc import Callable, Sequence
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
from octavo.model import Model, as_model


def evaluate(
    model: Model | PathLike,
    split: str | Sequence[str] | None = None,
    *,
    data: PathLike | None = None,
    format: Format | None = None,
    field: str | None = None,
    encoding: str | None = None,
    ngram: int | None = None,
    ngram_weight: float = 1.0,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Score]:
    """Scores every token of the named splits once; by default of all that the run's corpus has.

    A mixture also has a key for each source, such as "validation/code". `data` is a file, a folder, a glob or a
    prepared corpus, and is scored under the key "data". It is read as its extension says, or else as the run's text.
    `ngram` scores a Kneser-Ney model of that order instead, or with an `ngram_weight` below 1, a mixture of the two.
    """
    require_data_for(data, format, field, encoding)
    require(0 < ngram_weight <= 1, f"ngram_weight must be above 0 and at most 1, not {ngram_weight}.")
    require(ngram is not None or ngram_weight == 1, "ngram_weight needs ngram: the n-gram's order.")
    model = as_model(model)
    corpus = run_corpus(model.run) if split or data is None else None
    text = None
    if data is not None:
        text = open_text(model, os.fspath(data), format=format, field=field, encoding=encoding)

    scorer: Callable[..., Score] = score_split
    if ngram is not None:
        scorer = functools.partial(score_with_ngram, fit_ngram(corpus or run_corpus(model.run), ngram), ngram_weight)
    score = functools.partial(scorer, model, batch_size=batch_size, on_progress=on_progress)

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


def require_data_for(data: PathLike | None, *reading: str | None) -> None:
    require(
        data is not None or not any(reading),
        "--format, --field and --encoding say how to read --data. Pass that too, or leave them out.",
    )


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
