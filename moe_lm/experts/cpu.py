"""The grouped matmul for CPUs: a loop over the experts, and within it over tiles of each one's rows.

Shapes are static but trip counts are not, so the work follows the routing. A tile goes through the whole expert while
it is in cache. Loops of unknown length have no automatic gradient, so the backward pass walks the same tiles.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from moe_lm.experts.swiglu import Experts, narrow, widen

Carry = TypeVar("Carry")
Group = tuple[Experts, Int[Array, ""], Int[Array, ""]]
"""An expert's weights, its first row, and the row after its last."""


def grouped_swiglu(
    x: Float[Array, "rows dim"], experts: Experts, sizes: Int[Array, " experts"], mean_load: int | None = None
) -> Float[Array, "rows dim"]:
    tiles = _tile_sizes(mean_load or len(x) // len(sizes))
    # An expert's last tile may overhang its rows. The next expert overwrites that part, and the last one needs room.
    return _tiled(jnp.pad(x, ((0, tiles[-1]), (0, 0))), experts, sizes, tiles)[: len(x)]


def _tile_sizes(mean_load: int) -> tuple[int, ...]:
    """Large tiles multiply faster. One of the smaller ones then finishes a group, with little overhang."""
    if mean_load >= 256:
        return 288, 240, 192, 144, 96, 48
    return (64, 16) if mean_load >= 32 else (8,)


def _for_each_tile(
    tiles: tuple[int, ...], start: Array, end: Array, visit: Callable[[Array, int, Carry], Carry], carry: Carry
) -> Carry:
    for tile in tiles:
        count = jnp.maximum(0, end - start + tiles[-1] - 1) // tile
        carry = jax.lax.fori_loop(0, count, lambda i, c, at=start, n=tile: visit(at + i * n, n, c), carry)
        start += count * tile
    return carry


def _read(arrays: PyTree[Array], row: Int[Array, ""], count: int) -> PyTree[Array]:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, row, count), arrays)


def _write(arrays: PyTree[Array], tiles: PyTree[Array], row: Int[Array, ""]) -> PyTree[Array]:
    return jax.tree.map(lambda array, tile: jax.lax.dynamic_update_slice_in_dim(array, tile, row, 0), arrays, tiles)


def _groups(experts: Experts, sizes: Int[Array, " experts"]) -> tuple[Experts, Array, Array]:
    ends = jnp.cumsum(sizes)
    return experts, ends - sizes, ends


def _forward(x: Array, experts: Experts, sizes: Array, tiles: tuple[int, ...]) -> tuple[Array, PyTree[Array]]:
    def run_expert(results: PyTree[Array], group: Group) -> tuple[PyTree[Array], None]:
        weights, start, end = group

        def run_tile(row: Array, count: int, results: PyTree[Array]) -> PyTree[Array]:
            hidden = widen(_read(x, row, count), weights)
            return _write(results, (narrow(hidden, weights), hidden), row)

        return _for_each_tile(tiles, start, end, run_tile, results), None

    gate, up = (jax.lax.empty((len(x), experts.gate.shape[1]), x.dtype) for _ in range(2))
    (y, hidden), _ = jax.lax.scan(run_expert, (jax.lax.empty(x.shape, x.dtype), (gate, up)), _groups(experts, sizes))
    return y, (x, hidden, experts, sizes)


def _backward(tiles: tuple[int, ...], saved: PyTree[Array], dy: Array) -> tuple[Array, Experts, None]:
    x, hidden, experts, sizes = saved

    def run_expert(dx: Array, group: Group) -> tuple[Array, Experts]:
        weights, start, end = group

        def run_tile(row: Array, count: int, carry: tuple[Array, Experts]) -> tuple[Array, Experts]:
            dx, dweights = carry
            dy_tile = jnp.where((row + jnp.arange(count) < end)[:, None], _read(dy, row, count), 0)
            # Only the pullbacks are used, so the compiler drops the forward matmuls.
            dhidden, dnarrow = jax.vjp(narrow, _read(hidden, row, count), weights)[1](dy_tile)
            dx_tile, dwiden = jax.vjp(widen, _read(x, row, count), weights)[1](dhidden)
            return _write(dx, dx_tile, row), optax.tree.add(dweights, dwiden._replace(down=dnarrow.down))

        return _for_each_tile(tiles, start, end, run_tile, (dx, optax.tree.zeros_like(weights)))

    dx, dexperts = jax.lax.scan(run_expert, jax.lax.empty(x.shape, x.dtype), _groups(experts, sizes))
    return dx, dexperts, None


_tiled = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(3,))
_tiled.defvjp(_forward, _backward)
