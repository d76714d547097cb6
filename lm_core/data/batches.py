"""From the token store to batches. A training batch is a function of the seed and the step alone."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from lm_core.data.order import mix, shuffle
from lm_core.data.store import INNER_END, Corpus, Split
from lm_core.model import Inputs

PADDING = -1


class Batch(NamedTuple):
    inputs: Inputs
    targets: Int[Array, "batch predictions"]
    """The token after each of the last inputs, or `PADDING`."""


class Windows(NamedTuple):
    """What the host reads. The device makes a `Batch` of it."""

    tokens: Int[np.ndarray | Array, "*rows width"]
    """`lookback + 1` tokens of context, then the targets. It may hold `PADDING` and `INNER_END`."""
    domains: Int[np.ndarray | Array, "*rows"]


@dataclass(frozen=True)
class Layout:
    """How windows are cut from a stream, and how a window becomes inputs and targets."""

    seq_len: int
    lookback: int
    start_id: int
    end_id: int

    def cut(self, split: Split, starts: Int[np.ndarray, " rows"]) -> Int[np.ndarray, "rows width"]:
        """The windows whose first targets are at `starts`."""
        offsets = np.arange(-1 - self.lookback, self.seq_len)
        return split.read(starts[:, None] + offsets)

    def batch(self, windows: Windows) -> Batch:
        tokens, following = jnp.asarray(windows.tokens[:, :-1]), jnp.asarray(windows.tokens[:, 1:])
        # The token that ends a document as a target starts the next as an input.
        is_start, is_padding = tokens == self.end_id, following == PADDING
        tokens, following = (jnp.where(ids == INNER_END, self.end_id, ids) for ids in (tokens, following))
        index = jnp.arange(tokens.shape[1])[None]
        document_start = jax.lax.associative_scan(jnp.maximum, jnp.where(is_start | is_padding, index, 0), axis=1)
        inputs = Inputs(
            tokens=jnp.where(is_start | is_padding, self.start_id, tokens),
            positions=index - document_start,
            documents=jnp.where(is_padding, 0, document_start + 1),
            domains=jnp.asarray(windows.domains),
        )
        return Batch(inputs, following[:, self.lookback :])


def training_windows(corpus: Corpus, layout: Layout, seed: int, rows: Int[np.ndarray, " rows"]) -> Windows:
    """Rows of the endless training sequence. Step s (from 0) takes `batch_size` of them, from `s * batch_size`."""
    tokens = np.empty((len(rows), layout.lookback + 1 + layout.seq_len), np.int32)
    domains = np.empty(len(rows), np.int32)
    weights = [source.weight for source in corpus.sources.values()]
    left = np.arange(len(rows))
    for domain, source in enumerate(corpus.sources.values()):
        # A source takes evenly spaced rows from those that earlier sources left, so a row knows how many it had before.
        share = weights[domain] / sum(weights[domain:])
        taken = (rows * share).astype(np.int64)
        is_mine = ((rows + 1) * share).astype(np.int64) > taken
        split = source.splits["train"]
        tokens[left[is_mine]] = layout.cut(split, _starts(split, layout.seq_len, seed << 16 | domain, taken[is_mine]))
        domains[left[is_mine]] = domain
        left, rows = left[~is_mine], (rows - taken)[~is_mine]
    return Windows(tokens, domains)


def _starts(split: Split, seq_len: int, seed: int, draws: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """An epoch visits every window once. Each epoch has its own order, and cuts the ring at its own offset."""
    windows = -(-len(split.stream) // seq_len)
    epoch, index = np.divmod(draws, windows)
    key = mix(epoch.astype(np.uint64) + mix(np.array([seed + 1], np.uint64)))
    return shuffle(index, windows, key) * seq_len + (key % seq_len).astype(np.int64)


def scoring_windows(split: Split, layout: Layout, starts: Int[np.ndarray, " rows"], domain: int) -> Windows:
    """Windows that are padded past the end of the split."""
    tokens = layout.cut(split, np.minimum(starts, split.tokens))
    tokens[:, 1 + layout.lookback :][starts[:, None] + np.arange(layout.seq_len) >= split.tokens] = PADDING
    return Windows(tokens, np.full(len(starts), domain, np.int32))
