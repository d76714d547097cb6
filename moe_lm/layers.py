"""The transformer's small parts. Every matrix is stored `[outputs, inputs]`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.mesh import linear


def sharded_normal(std: float, *axes: str | None) -> nn.initializers.Initializer:
    """An initialiser that also says which mesh axis each dimension is split along."""
    return nn.with_partitioning(nn.initializers.normal(std), axes)


class Linear(nn.Module):
    outputs: int
    init_std: float

    @nn.compact
    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        return linear(x, self.param("weight", sharded_normal(self.init_std, None, "fsdp"), (self.outputs, x.shape[-1])))


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch length dim"]) -> Float[Array, "batch length dim"]:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * weight[None, None]
