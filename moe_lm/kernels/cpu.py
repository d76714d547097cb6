"""The kernel for CPUs: a tile of tokens is gathered, goes through its whole expert in cache, and is added back.

Loops of unknown length have no automatic gradient, so the backward pass walks the same tiles. Only the operands of
matmuls are narrow, because XLA would convert the whole of a narrow array to update a part of it.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from lm_core.backend.precision import contract, sum_of_outer_products
from moe_lm.kernels.dispatch import Groups
from moe_lm.kernels.experts import Experts
from moe_lm.kernels.tiles import Tile, Tiles, cut, for_each_tile, pad_groups, tile_heights


def grouped_experts(
    x: Float[Array, "tokens dim"], weights: Float[Array, "tokens k"], experts: Experts, groups: Groups, mean_load: int
) -> Float[Array, "tokens dim"]:
    heights = tile_heights(mean_load, experts.down[0].size)
    groups, is_real = pad_groups(groups, heights.step)
    tokens, row_weights = groups.choices // weights.shape[1], jnp.where(is_real, weights.ravel()[groups.choices], 0)
    return _tiled(x.astype(jnp.float32), row_weights, experts, tokens, cut(groups, heights), heights, x.dtype)


def _forward(
    x: Float[Array, "tokens dim"],
    weights: Float[Array, " rows"],
    experts: Experts,
    tokens: Int[Array, " rows"],
    tiles: Tiles,
    heights: range,
    dtype: DTypeLike,
) -> tuple[Float[Array, "tokens dim"], PyTree[Array]]:
    def visit(tile: Tile, carry: PyTree[Array]) -> PyTree[Array]:
        (y, kept), (up, down) = carry, _matrices(experts, tile)
        x_tile = _gather(x, tile.read(tokens)).astype(dtype)
        hidden = jnp.split(contract("rd,hd->rh", x_tile, up), len(kept), axis=1)
        y_tile = contract("rh,dh->rd", (experts.activate(*hidden) * tile.read(weights)[:, None]).astype(dtype), down)
        return _add(y, tile.read(tokens), y_tile), jax.tree.map(tile.write, kept, hidden)

    kept = [jax.ShapeDtypeStruct((len(tokens), experts.down.shape[2]), x.dtype)] * len(experts.up)
    y, kept = for_each_tile(tiles, heights, visit, _zeros_like((x, kept), after=x))
    return y, (x, weights, experts, tokens, tiles, kept)


def _backward(heights: range, dtype: DTypeLike, saved: PyTree[Array], dy: Float[Array, "tokens dim"]) -> PyTree[Array]:
    x, weights, experts, tokens, tiles, kept = saved

    def visit(tile: Tile, carry: PyTree[Array]) -> PyTree[Array]:
        (dx, dweights, dexperts), (up, down) = carry, _matrices(experts, tile)
        x_tile, dy_tile = (_gather(array, tile.read(tokens)) for array in (x, dy))
        weight = tile.read(weights)[:, None]

        active, pull_back = jax.vjp(experts.activate, *map(tile.read, kept))
        dactive = contract("rd,dh->rh", dy_tile.astype(dtype), down)
        dhidden = jnp.concatenate(pull_back(dactive * weight), axis=1).astype(dtype)
        dup = tuple(jnp.split(sum_of_outer_products(dhidden, x_tile), len(kept)))
        dexpert = experts.replace(up=dup, down=sum_of_outer_products((dy_tile * weight).astype(dtype), active))
        if tile.height == heights[-1]:  # No other tile can be its expert's second.
            dexpert = jax.tree.map(lambda part, stack: part + tile.read_expert(stack), dexpert, dexperts)
        return (
            _add(dx, tile.read(tokens), contract("rh,hd->rd", dhidden, up)),
            tile.write(dweights, jnp.sum(active * dactive, axis=1)),
            jax.tree.map(tile.write_expert, dexperts, dexpert),
        )

    return *for_each_tile(tiles, heights, visit, _zeros_like((x, weights, experts), after=dy)), None, None


_tiled = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(5, 6))
_tiled.defvjp(_forward, _backward)


def _matrices(experts: Experts, tile: Tile) -> tuple[Float[Array, "all_hidden dim"], Float[Array, "dim hidden"]]:
    """A slice of a stack is a copy anyway, so the upward matrices can become one for free."""
    expert = jax.tree.map(tile.read_expert, experts)
    return jnp.concatenate(expert.up), expert.down


def _gather(x: Float[Array, "tokens dim"], tokens: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
    return x.at[tokens].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add(
    x: Float[Array, "tokens dim"], tokens: Int[Array, " rows"], rows: Float[Array, "rows dim"]
) -> Float[Array, "tokens dim"]:
    return x.at[tokens].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


def _zeros_like(arrays: PyTree, after: Array) -> PyTree[Array]:
    """Zeros that XLA cannot tell are equal. It would make one array of them, and copy it for each loop."""
    zeros, _ = jax.lax.optimization_barrier((jax.tree.map(lambda _: 0.0, arrays), after))
    return jax.tree.map(jnp.full_like, arrays, zeros)
