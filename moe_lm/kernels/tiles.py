"""Cuts groups of any size into tiles of a few fixed heights, so that shapes are static and work follows the routing."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from moe_lm.kernels.dispatch import Groups

Carry = TypeVar("Carry")
Number = TypeVar("Number", int, Array)


class Tiles(NamedTuple):
    """Every tile, from the shortest to the tallest."""

    experts: Int[Array, " tiles"]
    starts: Int[Array, " tiles"]
    bounds: Int[Array, " heights_and_one"]
    """Where the tiles of each height begin, and the end of the last. Empty tiles come before them all."""


class Tile(NamedTuple):
    expert: Int[Array, ""]
    start: Int[Array, ""]
    height: int

    def read(self, rows: Shaped[Array, "rows *rest"]) -> Shaped[Array, "height *rest"]:
        return jax.lax.dynamic_slice_in_dim(rows, self.start, self.height, allow_negative_indices=False)

    def write(
        self, rows: Shaped[Array, "rows *rest"], new: Shaped[Array, "height *rest"]
    ) -> Shaped[Array, "rows *rest"]:
        return jax.lax.dynamic_update_slice_in_dim(rows, new, self.start, 0, allow_negative_indices=False)

    def read_expert(self, stack: Shaped[Array, "experts *rest"]) -> Shaped[Array, "*rest"]:
        return jax.lax.dynamic_index_in_dim(stack, self.expert, keepdims=False, allow_negative_indices=False)

    def write_expert(
        self, stack: Shaped[Array, "experts *rest"], new: Shaped[Array, "*rest"]
    ) -> Shaped[Array, "experts *rest"]:
        return jax.lax.dynamic_update_index_in_dim(
            stack, new.astype(stack.dtype), self.expert, 0, allow_negative_indices=False
        )


def tile_heights(mean_load: int, matrix_size: int) -> range:
    """Most groups fit one tile, since one large matmul beats several small ones, and overhang it by a few percent.

    Each height is compiled on its own, which for small matrices soon costs more than it saves.
    """
    most, tallest = min(12, max(3, matrix_size // 4096)), max(8, mean_load * 3 // 2)
    step = min(64, max(32, _round_up(tallest // most, 16)), _round_up(tallest, 8))
    return range(step, min(most * step, _round_up(tallest, step)) + 1, step)


def pad_groups(groups: Groups, multiple: int) -> tuple[Groups, Bool[Array, " rows"]]:
    """Groups that fill up to a multiple by repeating their last choice, and which of their rows are not repeats."""
    sizes = _round_up(groups.sizes, multiple)
    group, offset = _locate(sizes, _round_up(len(groups.choices) + len(sizes) * (multiple - 1), multiple))
    size = groups.sizes[group]
    choices = groups.choices[_starts(groups.sizes)[group] + jnp.minimum(offset, size - 1)]
    return Groups(choices, sizes), offset < size


def cut(groups: Groups, heights: range) -> Tiles:
    """Each padded group as tiles of the greatest height, and at most one shorter."""
    tallest = heights[-1]
    group, number = _locate(-(-groups.sizes // tallest), len(groups.sizes) + len(groups.choices) // tallest)
    height = jnp.clip(groups.sizes[group] - number * tallest, 0, tallest)
    order = jnp.argsort(height)
    bounds = jnp.sum(height[None] <= jnp.array([0, *heights])[:, None], axis=1)
    return Tiles(group[order], _starts(height)[order], bounds)


def for_each_tile(tiles: Tiles, heights: range, visit: Callable[[Tile, Carry], Carry], carry: Carry) -> Carry:
    """A loop for each height, which runs as often as there are such tiles."""

    def step(height: int, index: Int[Array, ""], carry: Carry) -> Carry:
        # The barrier keeps these lookups out of the loops over elements, which they would stop from vectorising.
        expert, start = jax.lax.optimization_barrier((tiles.experts[index], tiles.starts[index]))
        return visit(Tile(expert, start, height), carry)

    for height, first, end in zip(heights, tiles.bounds[:-1], tiles.bounds[1:], strict=True):
        carry = jax.lax.fori_loop(first, end, functools.partial(step, height), carry)
    return carry


def _locate(sizes: Int[Array, " groups"], count: int) -> tuple[Int[Array, " count"], Int[Array, " count"]]:
    """With groups end to end, the group of each place and the offset within it. The last group has no end."""
    group = jnp.searchsorted(_starts(sizes)[1:], jnp.arange(count), side="right", method="compare_all")
    return group, jnp.arange(count) - _starts(sizes)[group]


def _starts(sizes: Int[Array, " count"]) -> Int[Array, " count"]:
    return jnp.cumsum(sizes) - sizes


def _round_up(number: Number, multiple: int) -> Number:
    return -(-number // multiple) * multiple
