"""An n-gram of a run's own training text, scored on the same tokens: alone, or mixed with the run's model."""

from typing import Any

import numpy as np

from lm_core.data.batches import Windows, scoring_windows
from lm_core.data.coverage import lost_in_split
from lm_core.data.store import Corpus, Split
from lm_core.errors import require
from lm_core.inference.forward import forward_batches
from lm_core.inference.scoring import Score, measure_losses
from lm_core.inference.trained import Trained
from mlp_lm.ngram import KneserNey

MAX_COUNTS = 100_000_000
"""Tokens times the order. Counting takes about 50 bytes for each."""


def fit_ngram(corpus: Corpus, order: int) -> KneserNey:
    streams = [source.splits["train"].stream for source in corpus.sources.values()]
    tokens = sum(map(len, streams))
    require(
        tokens * order <= MAX_COUNTS,
        f"An n-gram is counted in memory, from at most {MAX_COUNTS:,} / order tokens. This corpus has {tokens:,}.",
    )
    return KneserNey(np.concatenate(streams), order, corpus.tokenizer.vocab_size, corpus.tokenizer.end_id)


def score_with_ngram(
    ngram: KneserNey, weight: float, model: Trained, split: Split, domain: int, **options: Any
) -> Score:
    """Each token's probability is `weight` times the n-gram's, plus the rest times the model's."""
    require(
        split.tokens <= MAX_COUNTS, f"An n-gram scores at most {MAX_COUNTS:,} tokens at once, not {split.tokens:,}."
    )
    losses = ngram.losses(split.stream)[: split.tokens]
    if weight < 1:

        def read(rows: np.ndarray) -> Windows:
            return scoring_windows(split, model.layout, rows * model.seq_len, domain)

        count = -(-split.tokens // model.seq_len)
        batches = forward_batches(model, measure_losses, read, count, batch_size=options["batch_size"])
        ours = np.concatenate([batch[is_target] for batch, is_target in batches])
        model.require_finite(ours)
        losses = -np.logaddexp(np.log(weight) - losses, np.log1p(-weight) - ours)
    return Score(float(losses.sum()), split.tokens, split.bytes, *lost_in_split(model.tokenizer, split))
