"""The grouped matmul for TPUs: JAX's Megablox kernels, which visit only the tiles that hold an expert's rows.

Anywhere else they run in Pallas's interpreter.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array, Float, Int

from moe_lm.kernels.dispatch import on_sorted_rows
from moe_lm.kernels.experts import Experts

LANES = 128
"""Every side of a tile is a multiple of this."""
MAX_ROW_TILE = 512
TILE_BYTES = 2048
"""The length of a tile's other sides. Two copies of each tile and a float32 sum must fit 16 MB of vector memory."""


@on_sorted_rows
def grouped_experts(
    x: Float[Array, "rows dim"], experts: Experts, sizes: Int[Array, " experts"], mean_load: int
) -> Float[Array, "rows dim"]:
    # Experts that share a tile each compute all of it, so it stays below the mean load. It must not be too small
    # for the buffer either: before jax 0.12, Megablox miscounts some thousands of tiles.
    tile = min(MAX_ROW_TILE, max(mean_load // 2, len(x) // 1024) // LANES * LANES or LANES)

    def matmul(x: Array, weights: Array) -> Array:
        return _grouped_matmul(x, weights, sizes, tile)

    hidden = experts.project_up(jnp.pad(x, ((0, -len(x) % tile), (0, 0))), matmul)
    # The backward pass applies the activation again, so that it keeps two wide arrays and not five.
    return jax.checkpoint(functools.partial(Experts.project_down, matmul=matmul))(experts, hidden)[: len(x)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "experts outputs inputs"],
    sizes: Int[Array, " experts"],
    tile: int,
) -> Float[Array, "rows outputs"]:
    """Megablox has a gradient of its own, but it rounds the weights' to bfloat16 and then transposes it."""
    return _multiply(x, weights, sizes, tile, transpose=True)


def _backward(tile: int, saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, None]:
    x, weights, sizes = saved
    # This result is float32, so one side of its tile is shorter.
    tiling = tile, _side(dy.shape[1], 4), _side(x.shape[1], x.dtype.itemsize)
    dweights = _call(tgmm, dy.T, x, sizes, jnp.float32, tiling)
    return _multiply(dy, weights, sizes, tile, transpose=False), dweights.astype(weights.dtype), None


_grouped_matmul.defvjp(lambda x, w, sizes, tile: (_grouped_matmul(x, w, sizes, tile), (x, w, sizes)), _backward)


def _multiply(x: Array, weights: Array, sizes: Array, tile: int, transpose: bool) -> Array:
    outputs = weights.shape[1 if transpose else 2]
    tiling = tile, _side(x.shape[1], x.dtype.itemsize), _side(outputs, x.dtype.itemsize)
    # A device that got no tokens computes one spare row, so that the kernel's grid is never empty.
    sizes = sizes.at[0].add(sizes.sum() == 0)
    return _call(gmm, x, weights.astype(x.dtype), sizes, x.dtype, tiling, transpose_rhs=transpose)


def _side(length: int, itemsize: int) -> int:
    """The side of the fewest tiles that cover `length`, with the least overhang."""
    tiles = -(-length * itemsize // TILE_BYTES)
    return -(-length // (tiles * LANES)) * LANES


def _call(kernel: Callable[..., Array], x: Array, *arguments: object, **options: bool) -> Array:
    with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
        return kernel(x, *arguments, **options, interpret=jax.default_backend() != "tpu")
