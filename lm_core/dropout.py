"""Dropout from a short hash. On a CPU, drawing each mask bit from Threefry costs more than a small model's matmuls."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Dropout(nn.Module):
    rate: float
    training: bool

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if not (self.training and self.rate):
            return x
        # MurmurHash3's finaliser of each unit's index, with fresh random bits mixed in at two points.
        first, second = jax.random.bits(self.make_rng("dropout"), (2,), jnp.uint32)
        noise = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape) + first
        noise = ((noise ^ noise >> 16) * np.uint32(0x85EBCA6B)) ^ second
        noise = (noise ^ noise >> 13) * np.uint32(0xC2B2AE35)
        return jnp.where(noise ^ noise >> 16 >= np.uint32(self.rate * 2**32), x / (1 - self.rate), 0)
