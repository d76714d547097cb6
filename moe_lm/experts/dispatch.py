"""Dispatch on one device: sort tokens by expert, run one grouped matmul, and sum each token's results."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_lm.experts.swiglu import Experts

Kernel = Callable[[Float[Array, "rows dim"], Experts, Int[Array, " experts"], int], Float[Array, "rows dim"]]
"""The grouped matmul: `swiglu` on rows sorted by expert, given each expert's rows and their mean under even routing.

Rows past the last group belong to no expert: their results and gradients may hold anything.
"""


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
    (tokens, k), num_experts = choices.shape, len(experts.gate)
    is_here = ((choices >= 0) & (choices < num_experts)).ravel()
    groups = jnp.where(is_here, choices.ravel(), num_experts)
    sizes = jnp.sum(groups[None] == jnp.arange(num_experts)[:, None], axis=1)  # `bincount` is a slow scatter.

    # Room for the worst routing, so that no token is ever dropped.
    rows = tokens * min(k, num_experts)
    choice_of_row = jnp.argsort(groups)[:rows]
    row_of_choice = jnp.zeros_like(groups).at[choice_of_row].set(jnp.arange(rows), unique_indices=True)
    row_of_choice = jnp.where(is_here, row_of_choice, rows)

    mean_load = tokens * k // (all_experts or num_experts)
    y = kernel(_permute(jnp.repeat(x, k, axis=0), choice_of_row, row_of_choice), experts, sizes, mean_load)
    y = _permute(y, row_of_choice, choice_of_row).reshape(tokens, k, -1)
    return jnp.sum(y * weights[:, :, None], axis=1)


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
