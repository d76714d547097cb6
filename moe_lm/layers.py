"""The transformer's small layers. Every matrix is stored `[outputs, inputs]`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.mesh import linear
from lm_core.parameters import Role, parameter
from lm_core.statistics import layer_number
from moe_lm.sizes import Sizes

Stream = Float[Array, "batch length dim"]


class Linear(nn.Module):
    outputs: int
    init_std: float
    role: Role = "matrix"

    @nn.compact
    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        shape, init = (self.outputs, x.shape[-1]), nn.initializers.normal(self.init_std)
        return linear(x, parameter(self, "weight", shape, init, self.role, (None, "fsdp")))


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
        weight = parameter(self, "weight", x.shape[-1:], nn.initializers.ones, "norm")
        x = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        return x * scale * jnp.expand_dims(weight, range(x.ndim - 1))


class Layer(nn.Module):
    """The Linen module that a part runs in: it owns the part's variables, and knows this layer's sizes."""

    config: Sizes

    @property
    def number(self) -> int:
        """Of the block that this is in, from 0."""
        return layer_number(self.path[0]) if self.path else 0

    def linear(
        self, name: str, x: Float[Array, "*rows inputs"], outputs: int, role: Role = "matrix"
    ) -> Float[Array, "*rows outputs"]:
        """A matrix without a bias, applied in the compute dtype."""
        return Linear(outputs, self.config.init_std, role, name=name)(x.astype(self.config.compute_dtype))

    def norm(self, name: str, x: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
        """RMSNorm over the last axis, in float32."""
        return RMSNorm(self.config.norm_epsilon, name=name)(x)
