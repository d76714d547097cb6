"""Runs text through a model, and keeps where each token went."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from lm_core.backend.compiler import batch_jit
from lm_core.data.batches import PADDING, Layout, Windows, scoring_windows
from lm_core.data.store import Split
from lm_core.inference.forward import rows_per_batch
from lm_core.inference.trained import Trained
from lm_core.mesh import fetch, load_rows
from lm_core.model import NO_DOMAIN, Mode, Variables
from moe_lm.config import TransformerConfig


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
    # Whatever the number of windows, a batch has one shape, so that all domains share one compilation.
    rows = rows_per_batch(model, model.seq_len, sys.maxsize, batch_size)

    def route(batch: Int[np.ndarray, " batch"]) -> tuple[Routes, int]:
        padded = np.pad(batch, (0, rows - len(batch)), constant_values=split.tokens)
        windows = load_rows(lambda mine: scoring_windows(split, layout, padded[mine], domain.id), rows, model.mesh)
        with jax.set_mesh(model.mesh):
            routes, is_real = fetch(_route(model.config, layout, model.variables, windows))
        return routes.select(is_real), len(batch)

    parts = []
    for routes, count in map(route, np.split(starts, range(rows, len(starts), rows))):
        parts.append(routes)
        on_windows(count)
    return Routes.join(parts)


@functools.partial(batch_jit, static_argnums=(0, 1))
def _route(
    config: TransformerConfig, layout: Layout, variables: Variables, windows: Windows
) -> tuple[Routes, jax.Array]:
    inputs, tokens = layout.batch(windows).inputs, jnp.asarray(windows.tokens)
    _, sown = config.build().apply(variables, inputs, Mode(), mutable=["routes"])
    layers = [sown["routes"][f"layer_{layer}"]["experts"]["routing"][0] for layer in range(config.num_layers)]
    follows = (inputs.positions > 0) & (jnp.roll(tokens[:, :-1], 1, axis=1) != layout.end_id)
    experts = jnp.stack([routing.experts for routing in layers], axis=2).astype(np.min_scalar_type(config.num_experts))
    weights = jnp.stack([routing.weights for routing in layers], axis=2).astype(jnp.float16)
    return Routes(tokens[:, :-1], follows, experts, weights), tokens[:, 1:] != PADDING  # type: ignore[arg-type]
