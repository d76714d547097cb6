"""`octavo.evaluate`"""

import dataclasses
import os
from collections.abc import Callable, Sequence

from lm_core.data.prepare import open_corpus, open_unsplit
from lm_core.data.store import Split
from lm_core.errors import require, suggest
from lm_core.runs.folder import Run
from lm_core.scoring import Score, score_split
from octavo.model import Model, PathLike, load


def evaluate(
    model: Model | PathLike,
    split: str | Sequence[str] | None = None,
    *,
    data: PathLike | None = None,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Score]:
    """Scores every token of the named splits once; by default of all that the run's corpus has.

    With `data`, it scores that file, read in the run's format, under the key "data".
    """
    model = model if isinstance(model, Model) else load(model)
    run, parts = model.run, {}
    if split or data is None:
        parts = _run_splits(run, [split] if isinstance(split, str) else split)
    if data is not None:
        parts["data"] = {0: open_unsplit(dataclasses.replace(run.config.data, path=os.fspath(data)), run.tokenizer)}
    return {
        name: Score.total(
            score_split(model, part, domain=domain, batch_size=batch_size, on_progress=on_progress)
            for domain, part in domains.items()
        )
        for name, domains in parts.items()
    }


def _run_splits(run: Run, names: Sequence[str] | None) -> dict[str, dict[int, Split]]:
    """Each named split of the run's corpus, by domain."""
    corpus = open_corpus(run.config.data)
    require(
        corpus.fingerprint == run.corpus_fingerprint,
        f"{run.config.data.path} has changed since this run was trained. To score it as it is, pass it as --data.",
    )
    splits: dict[str, dict[int, Split]] = {}
    for domain, source in enumerate(corpus.sources.values()):
        for name, part in source.splits.items():
            splits.setdefault(name, {})[domain] = part
    for name in names or ():
        require(name in splits, f"This run's corpus has no split {name!r}. {suggest(name, splits)}")
    return {name: splits[name] for name in names or splits}
