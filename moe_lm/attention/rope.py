"""Rotary position embedding (Su et al., 2021)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@functools.partial(jax.jit, static_argnames="base", inline=True)  # Traced once for all layers.
def rotate(
    x: Float[Array, "batch length heads size"], positions: Int[Array, "batch length"], base: float
) -> Float[Array, "batch length heads size"]:
    """Turns each pair of features (i, i + size/2) by an angle that grows with the position."""
    half = x.shape[-1] // 2
    # float32 whatever the dtype of x: bfloat16 cannot tell position 256 from 257.
    frequencies = (base ** -(np.arange(half) / half)).astype(np.float32)
    angles = positions[:, :, None, None] * frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # The barrier keeps any compiler from computing every sine again for each head.
    cos, sin = jax.lax.optimization_barrier((jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)))
    partners = jnp.flip(x.reshape(*x.shape[:-1], 2, half), axis=-2).reshape(x.shape)
    return (x * cos + partners * sin).astype(x.dtype)
