"""Dispatch across devices: tokens travel along the `expert` axis, and experts stay where they are.

Every device sees the tokens of its whole expert group and computes the choices that are its own. A sum then returns
each token's result to the device it came from. No buffer depends on the balance, so nothing overflows.

Along `fsdp` an expert is split by its hidden units, and whichever is smaller travels: the weights in training, and
the tokens when decoding. A part of the hidden units is a smaller expert, so the same sum completes its results.
"""

import functools

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lm_core.mesh import ROWS, axis_size, on_each_device
from moe_lm.kernels.dispatch import Kernel, dispatch
from moe_lm.kernels.experts import Experts


def splits(matrices: int) -> list[P]:
    """How each matrix of a stack of experts is split."""
    return [P("expert", "fsdp", None)] * (matrices - 1) + [P("expert", None, "fsdp")]


def _specs(experts: Experts) -> Experts:
    return Experts.of(experts.formula, splits(len(experts.up) + 1))


@functools.partial(jax.jit, static_argnames="kernel")
def run_experts(
    x: Float[Array, "batch length dim"],
    choices: Int[Array, "batch length k"],
    weights: Float[Array, "batch length k"],
    experts: Experts,
    kernel: Kernel,
) -> Float[Array, "batch length dim"]:
    local = functools.partial(_run_local_experts, kernel=kernel)
    return on_each_device(local, ROWS, ROWS, ROWS, _specs(experts))(x, choices, weights, experts)


def _run_local_experts(
    x: Float[Array, "batch length dim"],
    choices: Int[Array, "batch length k"],
    weights: Float[Array, "batch length k"],
    experts: Experts,
    kernel: Kernel,
) -> Float[Array, "batch length dim"]:
    shape, num_experts = x.shape, len(experts.down)
    x, choices, weights = (array.reshape(-1, array.shape[-1]) for array in (x, choices, weights))
    routes = [axis for axis in ("fsdp", "expert") if axis_size(axis) > 1]
    if "fsdp" in routes and x.size * axis_size("expert") > experts.down.size:
        routes.remove("fsdp")

        def gather(stack: Array, split: P) -> Array:
            return jax.lax.all_gather(stack.astype(x.dtype), "fsdp", axis=tuple(split).index("fsdp"), tiled=True)

        experts = jax.tree.map(gather, experts, _specs(experts))
    if not routes:
        return dispatch(x, choices, weights, experts, kernel).reshape(shape)

    x, choices, weights = jax.lax.all_gather((x, choices, weights), tuple(routes), tiled=True)
    choices -= jax.lax.axis_index("expert") * num_experts
    partial_sums = dispatch(x, choices, weights, experts, kernel, num_experts * axis_size("expert"))
    y = jax.lax.psum_scatter(partial_sums.astype(x.dtype), tuple(routes), tiled=True)
    return y.astype(partial_sums.dtype).reshape(shape)
