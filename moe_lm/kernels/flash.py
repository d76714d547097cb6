"""Flash attention, which never holds all the scores: cuDNN's on a GPU, and JAX's splash attention on a TPU.

Both compute what `attention.causal_attention` does.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm_core.mesh import ROWS, on_each_device
from moe_lm.kernels.attention import causal_attention

MIN_LENGTH = 128
"""Shorter rows have few scores, and take the plain path. Longer ones are padded to a multiple of this."""
MAX_SPLASH_BLOCK = 512


@functools.partial(jax.jit, static_argnames=("window", "kernel"))
def flash_attention(
    queries: Float[Array, "batch length heads size"],
    keys: Float[Array, "batch length kv_heads size"],
    values: Float[Array, "batch length kv_heads size"],
    positions: Int[Array, "batch length"],
    window: int,
    kernel: Callable[..., Array],
) -> Float[Array, "batch length heads size"]:
    """Runs `cudnn` or `splash` on each device's own rows."""
    if positions.shape[1] < MIN_LENGTH:
        return causal_attention(queries, keys, values, positions, window)
    documents = jnp.cumsum(positions == 0, axis=1)
    local = functools.partial(kernel, window=window)
    return on_each_device(local, ROWS, ROWS, ROWS, ROWS)(queries, keys, values, documents)


def cudnn(
    queries: Float[Array, "batch length heads size"],
    keys: Float[Array, "batch length kv_heads size"],
    values: Float[Array, "batch length kv_heads size"],
    documents: Int[Array, "batch length"],
    window: int,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Float[Array, "batch length heads size"]:
    """cuDNN takes documents only as a dense mask, so a device whose rows have no boundary goes without one."""
    _, length, _, size = queries.shape
    attend = functools.partial(
        jax.nn.dot_product_attention, scale=size**-0.5, is_causal=True, implementation=implementation
    )

    def without_mask(qkv: list[Array], documents: Array) -> Array:
        return attend(*qkv, local_window_size=(window - 1, 0) if window < length else None)

    def with_mask(qkv: list[Array], documents: Array) -> Array:
        # The window is part of the mask, because some versions of cuDNN refuse the two together.
        index = jnp.arange(documents.shape[1])
        is_near = index[:, None] - index[None] < window
        return attend(*qkv, mask=((documents[:, :, None] == documents[:, None]) & is_near[None])[:, None])

    @functools.partial(jax.checkpoint, policy=_is_attention)  # Or else every layer would keep its own mask.
    def either(qkv: list[Array], documents: Array) -> Array:
        return jax.lax.cond((documents[:, 0] == documents[:, -1]).all(), without_mask, with_mask, qkv, documents)

    return either(*_pad([queries, keys, values], documents, MIN_LENGTH, 8))[:, :length, :, :size]


def _is_attention(primitive: Any, *_: Any, **__: Any) -> bool:
    return "dot_product_attention" in primitive.name


def splash(
    queries: Float[Array, "batch length heads size"],
    keys: Float[Array, "batch length kv_heads size"],
    values: Float[Array, "batch length kv_heads size"],
    documents: Int[Array, "batch length"],
    window: int,
) -> Float[Array, "batch length heads size"]:
    """Anywhere but on a TPU it runs in Pallas's interpreter."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu  # Pallas is slow to import.

    _, length, heads, size = queries.shape
    blocks = -(-length // MAX_SPLASH_BLOCK)
    block = -(-length // (blocks * MIN_LENGTH)) * MIN_LENGTH
    queries = (queries.astype(jnp.float32) * size**-0.5).astype(queries.dtype)  # The kernel does not scale.
    qkv, documents = _pad([queries, keys, values], documents, block, MIN_LENGTH)

    shape = documents.shape[1], documents.shape[1]
    mask = tpu.LocalMask(shape, (window - 1, 0), offset=0) if window < length else tpu.CausalMask(shape)
    sides = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([mask] * heads),
        block_sizes=tpu.BlockSizes(**dict.fromkeys(sides, block)),  # type: ignore[arg-type]
        interpret=jax.default_backend() != "tpu",
    )
    mixed = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in qkv), tpu.SegmentIds(documents, documents))
    return mixed.swapaxes(1, 2)[:, :length, :, :size]


def _pad(qkv: list[Array], documents: Array, length: int, size: int) -> tuple[list[Array], Array]:
    """To multiples of `length` and `size`. No query sees later tokens, and zero features add nothing to a score."""
    extra = -documents.shape[1] % length
    qkv = [jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, -x.shape[3] % size))) for x in qkv]
    return qkv, jnp.pad(documents, ((0, 0), (0, extra)), mode="edge")
