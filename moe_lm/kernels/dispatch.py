"""Dispatch on one device: sort the tokens' choices by expert, and hand the groups to a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_lm.kernels.experts import Experts


class Groups(NamedTuple):
    choices: Int[Array, " rows"]
    """Places in the flattened `[tokens, k]` choices, sorted by expert. Those past the last group have none here."""
    sizes: Int[Array, " experts"]


Kernel = Callable[
    [Float[Array, "tokens dim"], Float[Array, "tokens k"], Experts, Groups, int], Float[Array, "tokens dim"]
]
"""The weighted sum of each token's experts, given the groups and their size under even routing."""

GroupedMatmuls = Callable[[Float[Array, "rows dim"], Experts, Int[Array, " experts"], int], Float[Array, "rows dim"]]
"""The experts on rows sorted by expert. The results and gradients of rows past the last group may hold anything."""


def dispatch(
    x: Float[Array, "tokens dim"],
    choices: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
    kernel: Kernel,
    all_experts: int | None = None,
) -> Float[Array, "tokens dim"]:
    """The weighted sum of each token's experts. A choice outside `experts` adds nothing and costs no matmul.

    `all_experts` counts those on other devices too.
    """
    (tokens, k), num_experts = choices.shape, len(experts.down)
    group = jnp.where((choices >= 0) & (choices < num_experts), choices, num_experts).ravel()
    sizes = jnp.sum(group[None] == jnp.arange(num_experts)[:, None], axis=1)  # `bincount` is a slow scatter.
    rows = tokens * min(k, num_experts)  # Room for the worst routing, so that no token is ever dropped.
    groups = Groups(_argsort(group, below=num_experts + 1)[:rows], sizes)
    return kernel(x, weights, experts, groups, tokens * k // (all_experts or num_experts))


def _argsort(keys: Int[Array, " count"], below: int) -> Int[Array, " count"]:
    """One integer that holds both a key and its place sorts several times faster than the pair."""
    count = len(keys)
    return jnp.sort(keys * count + jnp.arange(count), stable=False) % count if below * count < 2**31 else keys.argsort()


def on_sorted_rows(grouped_experts: GroupedMatmuls) -> Kernel:
    """The kernel that copies each token to a row of each of its groups, and gathers the results back."""

    def kernel(x: Array, weights: Array, experts: Experts, groups: Groups, mean_load: int) -> Array:
        (tokens, k), rows = weights.shape, len(groups.choices)
        used_rows = jnp.where(jnp.arange(rows) < groups.sizes.sum(), jnp.arange(rows), rows)
        row_of_choice = jnp.full(tokens * k, rows).at[groups.choices].set(used_rows, unique_indices=True)
        sorted_x = _permute(jnp.repeat(x, k, axis=0), groups.choices, row_of_choice)
        y = _permute(grouped_experts(sorted_x, experts, groups.sizes, mean_load), row_of_choice, groups.choices)
        return jnp.sum(y.reshape(tokens, k, -1) * weights[:, :, None], axis=1)

    return kernel


@jax.custom_vjp
def _permute(
    x: Float[Array, "before dim"], source: Int[Array, " after"], inverse: Int[Array, " before"]
) -> Float[Array, "after dim"]:
    """`x[source]`, or zeros where that is out of range. Knowing the inverse makes the gradient a gather too."""
    return x.at[source].get(mode="fill", fill_value=0)


_permute.defvjp(
    lambda x, source, inverse: (_permute(x, source, inverse), (source, inverse)),
    lambda saved, dy: (_permute(dy, saved[1], saved[0]), None, None),
)
