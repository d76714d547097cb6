"""Attention from plain matmuls, for any device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lm_core.backend.precision import contract

LONG = 1024
"""Past this length the backward pass computes the scores again, since keeping them takes its square in memory."""


def attend(
    queries: Float[Array, "batch queries heads size"],
    keys: Float[Array, "batch kv_heads keys size"],
    values: Float[Array, "batch kv_heads keys size"],
    visible: Bool[Array, "batch queries keys"],
) -> Float[Array, "batch queries heads size"]:
    """softmax(q k^T / sqrt(size)) v over the visible keys."""
    (batch, length, heads, size), kv_heads = queries.shape, keys.shape[1]
    # The query heads that share a key head become extra rows of one matmul.
    rows = queries.reshape(batch, length, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, size)
    bias = jnp.repeat(jnp.where(visible, 0.0, -jnp.inf), heads // kv_heads, axis=1)[:, None]
    scores = contract("bhqd,bhkd->bhqk", rows, keys) * size**-0.5 + bias
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    # Normalising the sum, and not each weight, saves a pass over the largest array.
    mixed = contract("bhqk,bhkd->bhqd", weights.astype(values.dtype), values) / weights.sum(axis=-1, keepdims=True)
    return mixed.astype(queries.dtype).reshape(batch, kv_heads, length, -1).swapaxes(1, 2).reshape(queries.shape)


def block_length(length: int) -> int:
    """More blocks skip more keys and hold fewer scores, but each is compiled on its own."""
    return max(64, -(-length // (16 if length > LONG else 4)))


@functools.partial(jax.jit, static_argnames="window")
def causal_attention(
    queries: Float[Array, "batch length heads size"],
    keys: Float[Array, "batch length kv_heads size"],
    values: Float[Array, "batch length kv_heads size"],
    positions: Int[Array, "batch length"],
    window: int,
) -> Float[Array, "batch length heads size"]:
    """Each query sees the last `window` tokens of its own document.

    Queries go in blocks, and a block skips the keys that none of its queries can see.
    """
    length = positions.shape[1]
    block, attend_block = block_length(length), jax.checkpoint(attend) if length > LONG else attend
    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    starts, outputs = range(0, length, block), []
    for start, block_queries in zip(starts, jnp.split(queries, list(starts[1:]), axis=1), strict=True):
        first, end = max(0, start - window + 1), min(length, start + block)
        visible = _visible(positions, window, range(start, end), range(first, end))
        outputs.append(attend_block(block_queries, keys[:, :, first:end], values[:, :, first:end], visible))
    return jnp.concatenate(outputs, axis=1)


def attention_logits(
    queries: Float[Array, "batch length heads size"],
    keys: Float[Array, "batch length kv_heads size"],
    positions: Int[Array, "batch length"],
    window: int,
) -> Float[Array, "batch heads length length"]:
    """All of them at once, which no kernel holds."""
    keys = jnp.repeat(keys, queries.shape[2] // keys.shape[2], axis=2)
    logits = contract("bqhd,bkhd->bhqk", queries, keys) * queries.shape[3] ** -0.5
    everything = range(positions.shape[1])
    return jnp.where(_visible(positions, window, everything, everything)[:, None], logits, -jnp.inf)


def _visible(
    positions: Int[Array, "batch length"], window: int, queries: range, keys: range
) -> Bool[Array, "batch queries keys"]:
    distance = (jnp.arange(queries.start, queries.stop)[:, None] - jnp.arange(keys.start, keys.stop)[None])[None]
    return (distance >= 0) & (distance <= jnp.minimum(positions, window - 1)[:, queries.start : queries.stop, None])
