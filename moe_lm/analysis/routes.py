"""Runs text through a model, and keeps where each token went."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lm_core.data.batches import PADDING, Batch, Windows, scoring_windows
from lm_core.data.store import INNER_END, Split
from lm_core.errors import require
from lm_core.inference.forward import forward_batches
from lm_core.inference.trained import Trained
from lm_core.model import NO_DOMAIN, Output
from lm_core.statistics import in_order


class Domain(NamedTuple):
    """A kind of text."""

    split: Split
    id: int = NO_DOMAIN
    """What the router is told: which source of its training mixture this is."""


class Routes(NamedTuple):
    """Tokens in reading order."""

    tokens: Int[np.ndarray, " tokens"]
    follows: Bool[np.ndarray, " tokens"]
    """Whether the token before this one is its neighbour: in the same window and the same document."""
    experts: Int[np.ndarray, "tokens layers k"]
    weights: Float[np.ndarray, "tokens layers k"]

    def select(self, which: np.ndarray | slice) -> Self:
        return type(self)(*(field[which] for field in self))

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def spread_windows(split: Split, seq_len: int, tokens: int) -> Int[np.ndarray, " windows"]:
    """Where evenly spaced windows start that hold about this many tokens, or the whole split."""
    windows = -(-len(split.stream) // seq_len)
    count = min(windows, -(-tokens // seq_len))
    return np.arange(count) * windows // count * seq_len


def middle_windows(split: Split, seq_len: int, tokens: int) -> Int[np.ndarray, " windows"]:
    """Where adjacent windows start that hold this many tokens. A file's own start is often a licence or an index."""
    first = max(0, len(split.stream) - tokens) // 2 // seq_len * seq_len
    return np.arange(first, min(len(split.stream), first + tokens + 1), seq_len)


def collect_routes(
    model: Trained,
    domain: Domain,
    starts: Int[np.ndarray, " windows"],
    batch_size: int | None = None,
    on_windows: Callable[[int], None] = lambda count: None,
) -> Routes:
    """The routes of these windows. The token between two documents appears as the end token."""
    # Scoring never feeds in the last token of running text, since nothing is predicted from it. Here it counts.
    split, layout = dataclasses.replace(domain.split, tokens=len(domain.split.stream)), model.layout

    def read(rows: Int[np.ndarray, " rows"]) -> Windows:
        return scoring_windows(split, layout, starts[rows], domain.id)

    parts, done = [], 0
    # Whatever the number of windows, a batch has one shape, so that all domains share one compilation.
    batches = forward_batches(model, _measure, read, len(starts), batch_size=batch_size, shaped_for=sys.maxsize)
    for experts, weights, is_inside in batches:
        tokens = np.asarray(read(np.arange(done, done := done + len(experts))).tokens)
        tokens = np.where(tokens == INNER_END, layout.end_id, tokens)
        follows = is_inside & (np.roll(tokens[:, :-1], 1, axis=1) != layout.end_id)
        parts.append(Routes(tokens[:, :-1], follows, experts, weights).select(tokens[:, 1:] != PADDING))
        model.require_finite(parts[-1].weights)
        on_windows(len(experts))
    return Routes.join(parts)


def _measure(output: Output, batch: Batch) -> tuple[Array, Array, Array]:
    numbers, routes = zip(*in_order(output.intermediates.get("routes", {"none": None})), strict=True)
    require(
        len(set(numbers)) == len(numbers) and len({route and route[0].shape for route in routes} - {None}) == 1,
        "The routing report needs one router in each sparse layer, and the same top_k in all. Model.inspect has the "
        "routes of any model.",
    )
    experts, weights = (jnp.stack(layers, axis=2) for layers in zip(*routes, strict=True))
    return experts.astype(jnp.uint16), weights.astype(jnp.float16), batch.inputs.positions > 0
