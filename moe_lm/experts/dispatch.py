"""Dispatch on one device: sort tokens by expert, run one grouped matmul, and sum each token's results."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_lm.experts.swiglu import Experts, Kernel


def dispatch(
    x: Float[Array, "tokens dim"],
    choices: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
    kernel: Kernel,
) -> Float[Array, "tokens dim"]:
    """The weighted sum of each token's experts. A choice outside `experts` adds nothing and costs nothing."""
    (tokens, k), num_experts = choices.shape, len(experts.gate)
    is_here = ((choices >= 0) & (choices < num_experts)).ravel()
    groups = jnp.where(is_here, choices.ravel(), num_experts)
    sizes = jnp.bincount(groups, length=num_experts + 1)[:-1]

    # Room for the worst routing, so that no token is ever dropped.
    rows = tokens * min(k, num_experts)
    choice_of_row = jnp.argsort(groups)[:rows]
    row_of_choice = jnp.zeros_like(groups).at[choice_of_row].set(jnp.arange(rows), unique_indices=True)
    row_of_choice = jnp.where(is_here, row_of_choice, rows)

    y = kernel(_permute(jnp.repeat(x, k, axis=0), choice_of_row, row_of_choice), experts, sizes)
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
