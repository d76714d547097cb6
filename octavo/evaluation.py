"""`octavo.evaluate`"""

import functools
import os
from collections.abc import Callable, Sequence

from lm_core.data.config import DataConfig, Format
from lm_core.data.prepare import find_cached, open_corpus, open_unsplit
from lm_core.data.store import Corpus
from lm_core.errors import UserError, require, suggest
from lm_core.inference.scoring import Score, score_split
from lm_core.model import NO_DOMAIN
from lm_core.runs.folder import Run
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
        config = data_config(model.run, os.fspath(data), format).reading(data, field=field, encoding=encoding)
        text = open_unsplit(config, model.tokenizer)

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


def data_config(run: Run | None, path: str, format: Format | None) -> DataConfig:
    config = run.config.data if run else DataConfig(path=path)
    is_other_kind = ".txt" in path.lower() and config.format not in ("text", "list")
    return config.reading(path, format=format or ("text" if is_other_kind else None), force_format=bool(format))


def run_corpus(run: Run | None) -> Corpus:
    """What the run was trained on: from the cache, or else from where it was."""
    if run is None:
        raise UserError("A Hugging Face model has no splits. Pass the text to score as --data=PATH.")
    if corpus := find_cached(run.corpus_fingerprint):
        return corpus
    try:
        corpus = open_corpus(run.config.data, run.tokenizer)
    except UserError as error:
        raise UserError(f"{error}\nThis run's splits need its corpus. To score other text, pass --data.") from error
    require(
        corpus.fingerprint == run.corpus_fingerprint,
        f"{', '.join(run.config.data.paths)} has changed since this run was trained. "
        "To score it as it is, pass it as --data.",
    )
    return corpus


def _split_names(corpus: Corpus, split: str | Sequence[str] | None) -> Sequence[str]:
    known = list(dict.fromkeys(name for source in corpus.sources.values() for name in source.splits))
    names = [split] if isinstance(split, str) else split or known
    for name in names:
        require(name in known, f"This run's corpus has no split {name!r}. {suggest(name, known)}")
    return names
