"""The attention layer and its key-value cache."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lm_core.backend import cpu
from lm_core.model import Inputs, Mode
from moe_lm.attention.rope import rotate
from moe_lm.config import TransformerConfig
from moe_lm.kernels.attention import attend
from moe_lm.kernels.choice import attention_kernel
from moe_lm.layers import Linear


class Attention(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode
    ) -> Float[Array, "batch length dim"]:
        config, (batch, length, dim) = self.config, x.shape
        x = x.astype(config.compute_dtype)

        def heads(name: str, count: int) -> Float[Array, "batch length heads size"]:
            return Linear(count * config.head_size, config.init_std, name=name)(x).reshape(batch, length, count, -1)

        queries = rotate(heads("query", config.num_heads), inputs.positions, config.rope_base)
        keys = rotate(heads("key", config.num_kv_heads), inputs.positions, config.rope_base)
        values = heads("value", config.num_kv_heads)

        window = config.sliding_window or max(length, mode.decode_length)
        # A CPU would widen the whole of a narrow cache at every step.
        cache_dtype = jnp.float32 if cpu.decoding.value else x.dtype
        new_keys, new_values = (array.swapaxes(1, 2).astype(cache_dtype) for array in (keys, values))
        if self.has_variable("cache", "keys"):
            past = self.extend_cache(new_keys, new_values, inputs.positions, window)
            mixed = attend(queries.astype(cache_dtype), *past).astype(x.dtype)
        else:
            mixed = attention_kernel(config)(queries, keys, values, inputs.positions, window)
            if mode.decode_length:
                self.start_cache(new_keys[:, :, -window:], new_values[:, :, -window:], min(window, mode.decode_length))
        return Linear(dim, config.init_std, name="output")(mixed.reshape(batch, length, -1))

    def start_cache(
        self,
        keys: Float[Array, "batch kv_heads length size"],
        values: Float[Array, "batch kv_heads length size"],
        slots: int,
    ) -> None:
        length = keys.shape[2]
        self.put_variable("cache", "length", jnp.int32(length))
        for name, prompt in (("keys", keys), ("values", values)):
            self.put_variable("cache", name, jnp.pad(prompt, ((0, 0), (0, 0), (0, slots - length), (0, 0))))

    def extend_cache(
        self,
        key: Float[Array, "batch kv_heads 1 size"],
        value: Float[Array, "batch kv_heads 1 size"],
        position: Int[Array, "batch 1"],
        window: int,
    ) -> tuple[
        Float[Array, "batch kv_heads slots size"],
        Float[Array, "batch kv_heads slots size"],
        Bool[Array, "batch 1 slots"],
    ]:
        """Adds one token. The cache is a ring: a token takes the slot of one that has left the window."""
        keys, values, length = (self.variables["cache"][name] for name in ("keys", "values", "length"))
        slots = keys.shape[2]
        keys = jax.lax.dynamic_update_slice_in_dim(keys, key, length % slots, axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, length % slots, axis=2)
        for name, updated in (("keys", keys), ("values", values), ("length", length + 1)):
            self.put_variable("cache", name, updated)
        distance = (length - jnp.arange(slots)) % slots
        return keys, values, distance[None, None] <= jnp.minimum(position, window - 1)[:, :, None]
