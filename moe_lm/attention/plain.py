"""Attention from plain matmuls, for any device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lm_core.precision import contract

MIN_BLOCK = 64
MAX_BLOCKS = 4


def attend(
    queries: Float[Array, "batch kv_heads group queries size"],
    keys: Float[Array, "batch kv_heads keys size"],
    values: Float[Array, "batch kv_heads keys size"],
    visible: Bool[Array, "batch queries keys"],
) -> Float[Array, "batch kv_heads group queries size"]:
    scores = contract("bhgqd,bhkd->bhgqk", queries, keys) * queries.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf), axis=-1)
    return contract("bhgqk,bhkd->bhgqd", weights.astype(values.dtype), values).astype(values.dtype)


@functools.partial(jax.jit, static_argnames="window")
def causal_attention(
    queries: Float[Array, "batch kv_heads group length size"],
    keys: Float[Array, "batch kv_heads length size"],
    values: Float[Array, "batch kv_heads length size"],
    positions: Int[Array, "batch length"],
    window: int,
) -> Float[Array, "batch kv_heads group length size"]:
    """Each query sees the last `window` tokens of its own document.

    Queries go in blocks, and a block skips the keys that none of its queries can see.
    """
    length = positions.shape[1]
    block = max(MIN_BLOCK, -(-length // MAX_BLOCKS))
    reach = jnp.minimum(positions, window - 1)
    outputs = []
    for start in range(0, length, block):
        first, end = max(0, start - window + 1), min(length, start + block)
        distance = (jnp.arange(start, end)[:, None] - jnp.arange(first, end)[None])[None]
        visible = (distance >= 0) & (distance <= reach[:, start:end, None])
        outputs.append(attend(queries[..., start:end, :], keys[:, :, first:end], values[:, :, first:end], visible))
    return jnp.concatenate(outputs, axis=3)
