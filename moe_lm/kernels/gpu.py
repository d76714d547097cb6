"""The grouped matmul for any GPU, from batched matmuls alone.

One batch gives every expert a little more than the mean load, which is nearly all of the work. A loop then takes
tiles from the experts that have rows left, so it runs only as long as the routing is uneven. A GPU waits for the
host on each trip of such a loop, which is why the CPU's kernel would be slow here.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from moe_lm.kernels.dispatch import on_sorted_rows
from moe_lm.kernels.experts import Experts

Carry = TypeVar("Carry")


class Shape(NamedTuple):
    experts: int
    rows: int


class Slots(NamedTuple):
    """What one batched matmul computes."""

    experts: Int[Array, " width"]
    rows: Int[Array, "width rows"]
    """Out of range where an expert has no more, so that reads give zeros and writes are dropped."""


@on_sorted_rows
def grouped_experts(
    x: Float[Array, "rows dim"], experts: Experts, sizes: Int[Array, " experts"], mean_load: int
) -> Float[Array, "rows dim"]:
    return _batched(x, experts, sizes, *batch_shapes(len(x), len(sizes), mean_load))


def batch_shapes(rows: int, experts: int, mean_load: int) -> tuple[Shape, Shape]:
    """The shape of the first batch, and of those in the loop."""
    multiple = 128 if mean_load >= 1024 else 16
    capacity = min(rows, (mean_load * 9 // 8 // multiple + 1) * multiple)
    tile = (mean_load // 4 // multiple + 1) * multiple
    return Shape(min(experts, rows), capacity), Shape(-(-experts // 8), min(rows, max(tile, 64)))


def _next_batch(shape: Shape, sizes: Array, left: Array, rows: int) -> tuple[Slots, Array]:
    """Rows of the experts with the most `left`, and how many each expert has left after that."""
    chosen = jnp.arange(len(sizes)) if shape.experts == len(sizes) else jax.lax.top_k(left, shape.experts)[1]
    offsets = jnp.arange(shape.rows)[None]
    unused = rows + jnp.arange(shape.experts * shape.rows).reshape(shape)
    taken = jnp.where(offsets < left[chosen, None], (jnp.cumsum(sizes) - left)[chosen, None] + offsets, unused)
    return Slots(chosen, taken), jnp.maximum(0, left.at[chosen].add(-shape.rows))


def _finish(
    first: Shape, rest: Shape, sizes: Array, rows: int, visit: Callable[[Slots, Carry], Carry], carry: Carry
) -> Carry:
    """Visits the rows that the first batch left."""
    if first.rows == rows:  # None can be left, so decoding never waits for the host.
        return carry

    def trip(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        batch, left = _next_batch(rest, sizes, state[0], rows)
        return left, visit(batch, state[1])

    return jax.lax.while_loop(lambda state: state[0].any(), trip, (_next_batch(first, sizes, sizes, rows)[1], carry))[1]


def _read(x: Float[Array, "rows dim"], batch: Slots) -> Float[Array, "width tile dim"]:
    return x.at[batch.rows].get(mode="fill", fill_value=0)


def _write(x: Float[Array, "rows dim"], batch: Slots, new: Float[Array, "width tile dim"]) -> Float[Array, "rows dim"]:
    return x.at[batch.rows].set(new, mode="drop", unique_indices=True)


def _weights(experts: Experts, batch: Slots) -> Experts:
    return jax.tree.map(lambda stack: stack if len(stack) == len(batch.experts) else stack[batch.experts], experts)


def _accumulate(total: Array, batch: Slots, part: Array) -> Array:
    return total + part if len(total) == len(part) else total.at[batch.experts].add(part, unique_indices=True)


def _forward(x: Array, experts: Experts, sizes: Array, first: Shape, rest: Shape) -> tuple[Array, PyTree[Array]]:
    def run(batch: Slots, y: Array) -> Array:
        return _write(y, batch, jax.vmap(Experts.__call__)(_weights(experts, batch), _read(x, batch)))

    batch, _ = _next_batch(first, sizes, sizes, len(x))
    weights = _weights(experts, batch)
    hidden = jax.vmap(Experts.project_up)(weights, _read(x, batch))
    y = _write(jnp.zeros_like(x), batch, jax.vmap(Experts.project_down)(weights, hidden))
    return _finish(first, rest, sizes, len(x), run, y), (x, hidden, experts, sizes)


def _backward(first: Shape, rest: Shape, saved: PyTree[Array], dy: Array) -> tuple[Array, Experts, None]:
    x, first_hidden, experts, sizes = saved

    def run(batch: Slots, carry: tuple[Array, Experts], hidden: PyTree[Array] = None) -> tuple[Array, Experts]:
        (dx, dexperts), weights = carry, _weights(experts, batch)
        # The loop computes its hidden units again, since keeping them would take room for the worst routing.
        again, pull_up = jax.vjp(jax.vmap(Experts.project_up), weights, _read(x, batch))
        ddown, dhidden = jax.vjp(jax.vmap(Experts.project_down), weights, hidden or again)[1](_read(dy, batch))
        dup, dx_batch = pull_up(dhidden)
        dweights = dup.replace(down=ddown.down)
        return _write(dx, batch, dx_batch), jax.tree.map(lambda a, b: _accumulate(a, batch, b), dexperts, dweights)

    batch, _ = _next_batch(first, sizes, sizes, len(x))
    carry = run(batch, jax.tree.map(jnp.zeros_like, (x, experts)), first_hidden)
    return *_finish(first, rest, sizes, len(x), run, carry), None


_batched = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(3, 4))
_batched.defvjp(_forward, _backward)
