"""Dispatch for a CPU that decodes a few tokens: each choice in turn, read straight from the stack of experts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm_core.backend import cpu
from moe_lm.kernels.experts import Experts

MAX_CHOICES_PER_EXPERT = 8


def has_few_choices(choices: Int[Array, "batch length k"], num_experts: int) -> bool:
    return cpu.decoding.value and choices.size <= MAX_CHOICES_PER_EXPERT * num_experts


def run_one_by_one(
    x: Float[Array, "batch length dim"],
    choices: Int[Array, "batch length k"],
    weights: Float[Array, "batch length k"],
    experts: Experts,
) -> Float[Array, "batch length dim"]:
    """Negative choices are padding, which a batch of several tokens skips."""
    rows, k = x.reshape(-1, x.shape[-1]), choices.shape[-1]
    choices, weights = choices.ravel(), weights.ravel()

    def contribution(choice: Int[Array, ""] | int) -> Float[Array, " dim"]:
        expert = jax.tree.map(lambda stack: stack[choices[choice]], experts)
        return weights[choice] * expert(rows[choice // k])

    if len(rows) == 1:
        return jnp.stack([contribution(choice) for choice in range(k)]).sum(axis=0).reshape(x.shape)
    order = jnp.argsort(-choices)  # An expert's choices follow each other, while it is in the processor's cache.
    zeros = jnp.zeros(rows.shape, jnp.float32)
    y = jax.lax.fori_loop(0, (choices >= 0).sum(), lambda i, y: y.at[order[i] // k].add(contribution(order[i])), zeros)
    return y.reshape(x.shape)
