"""From logits to a token. The settings are data, so that new ones compile nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray


class Rule(NamedTuple):
    temperature: Float[ArrayLike, ""]
    top_k: Int[ArrayLike, ""]
    top_p: Float[ArrayLike, ""]


def draw(logits: Float[Array, " vocab"], key: PRNGKeyArray, rule: Rule) -> Int[Array, ""]:
    """Temperature, then top-k, then top-p, in transformers' order."""

    def draw_at_random() -> Int[Array, ""]:
        scaled = (logits - logits.max()) / rule.temperature
        odds = jnp.exp(scaled)
        floor = jax.lax.cond(
            jnp.less(rule.top_k, len(odds)), lambda: _floor(odds, jnp.ones_like(odds), rule.top_k), lambda: 0.0
        )
        kept = jnp.where(odds >= floor, odds, 0)
        floor = jax.lax.cond(
            jnp.less(rule.top_p, 1), lambda: _floor(kept, kept, rule.top_p * kept.sum()), lambda: floor
        )
        return jax.random.categorical(key, jnp.where(odds >= floor, scaled, -jnp.inf))

    return jax.lax.cond(
        jnp.greater(rule.temperature, 0) & jnp.greater(rule.top_k, 1), draw_at_random, lambda: jnp.argmax(logits)
    )


def _floor(odds: Float[Array, " vocab"], weights: Float[Array, " vocab"], total: ArrayLike) -> Float[Array, ""]:
    """The highest value such that the odds at or above it weigh `total`.

    Positive floats are ordered as their bits are, so 30 sums settle it bit by bit. That is far cheaper than a sort.
    """
    bits = jax.lax.bitcast_convert_type(odds, jnp.int32)

    def try_bit(index: Array, floor: Array) -> Array:
        raised = floor | (1 << (29 - index))
        return jnp.where(jnp.where(bits >= raised, weights, 0).sum() >= total, raised, floor)

    floor = jax.lax.bitcast_convert_type(jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0)), jnp.float32)
    return jnp.minimum(floor, odds.max())
