"""Dispatch across devices: tokens travel along the `expert` axis, and experts stay where they are.

Every device sees the tokens of its whole expert group and computes the choices that are its own. A sum then returns
each token's result to the device it came from. No buffer depends on the balance, so nothing overflows.
"""

import functools

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lm_core.mesh import ROWS, axis_size, on_each_device
from moe_lm.experts.dispatch import dispatch
from moe_lm.experts.swiglu import Experts, Kernel

EXPERT_AXES = ("expert", "fsdp", None)
"""How a stack of experts is split."""


@functools.partial(jax.jit, static_argnames="kernel")
def run_experts(
    x: Float[Array, "batch length dim"],
    choices: Int[Array, "batch length k"],
    weights: Float[Array, "batch length k"],
    experts: Experts,
    kernel: Kernel,
) -> Float[Array, "batch length dim"]:
    local = functools.partial(_run_local_experts, kernel=kernel)
    return on_each_device(local, ROWS, ROWS, ROWS, P(*EXPERT_AXES))(x, choices, weights, experts)


def _run_local_experts(
    x: Float[Array, "batch length dim"],
    choices: Int[Array, "batch length k"],
    weights: Float[Array, "batch length k"],
    experts: Experts,
    kernel: Kernel,
) -> Float[Array, "batch length dim"]:
    shape = x.shape
    x, choices, weights = (array.reshape(-1, array.shape[-1]) for array in (x, choices, weights))
    if axis_size("fsdp") > 1:
        experts = jax.tree.map(lambda w: jax.lax.all_gather(w.astype(x.dtype), "fsdp", axis=1, tiled=True), experts)
    if axis_size("expert") == 1:
        return dispatch(x, choices, weights, experts, kernel).reshape(shape)

    x, choices, weights = jax.lax.all_gather((x, choices, weights), "expert", tiled=True)
    first_expert = jax.lax.axis_index("expert") * len(experts.gate)
    partial_sums = dispatch(x, choices - first_expert, weights, experts, kernel)
    return jax.lax.psum_scatter(partial_sums, "expert", tiled=True).reshape(shape)
