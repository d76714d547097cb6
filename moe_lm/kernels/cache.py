"""The key-value cache. It is a ring: a token takes the slot of one that has left the window."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm_core.backend.cpu import cache_dtype
from moe_lm.kernels.attention import attend


def attend_with_cache(
    module: nn.Module,
    kernel: Callable[..., Array],
    queries: Float[Array, "batch length heads size"],
    keys: Float[Array, "batch length kv_heads size"],
    values: Float[Array, "batch length kv_heads size"],
    positions: Int[Array, "batch length"],
    window: int,
    longest: int,
) -> Float[Array, "batch length heads size"]:
    """The prompt goes through `kernel`, and starts a cache in `module`. Each later call brings one token."""
    # A layer may attend more than once, as differential attention does. Each call gets a cache of its own.
    name = f"call_{len(module.get_variable('calls', 'to_mix', ()))}"
    module.sow("calls", "to_mix", ())
    dtype = cache_dtype(queries.dtype)
    new = [array.swapaxes(1, 2).astype(dtype) for array in (keys, values)]

    if not module.has_variable("cache", name):
        length, slots = min(window, keys.shape[1]), min(window, longest)
        held = [jnp.pad(array[:, :, -window:], ((0, 0), (0, 0), (0, slots - length), (0, 0))) for array in new]
        module.put_variable("cache", name, (*held, jnp.int32(length)))
        return kernel(queries, keys, values, positions, window)

    *held, seen = module.variables["cache"][name]
    slots = held[0].shape[2]
    held = [jax.lax.dynamic_update_slice_in_dim(*pair, seen % slots, axis=2) for pair in zip(held, new, strict=True)]
    module.put_variable("cache", name, (*held, seen + 1))
    distance = (seen - jnp.arange(slots)) % slots
    visible = distance[None, None] <= jnp.minimum(positions, window - 1)[:, :, None]
    return attend(queries.astype(dtype), held[0], held[1], visible).astype(queries.dtype)
