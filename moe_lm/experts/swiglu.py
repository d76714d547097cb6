"""One expert: a SwiGLU feed-forward block (Shazeer, 2020)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from lm_core.backend.precision import matmul

Matmul = Callable[[Array, Array], Array]


class Experts(NamedTuple):
    """The weights of one expert, or of a stack of them.

    Each matrix is `[outputs, inputs]`, as Hugging Face stores it. So an expert is three contiguous blocks that can be
    mapped from a file as they are, and decoding reads each row of weights once, in order.
    """

    gate: Float[Array, "*experts hidden dim"]
    up: Float[Array, "*experts hidden dim"]
    down: Float[Array, "*experts dim hidden"]


def swiglu(x: Float[Array, "*rows dim"], weights: Experts) -> Float[Array, "*rows dim"]:
    return narrow(widen(x, weights), weights)


def widen(
    x: Float[Array, "*rows dim"], weights: Experts, matmul: Matmul = matmul
) -> tuple[Float[Array, "*rows hidden"], Float[Array, "*rows hidden"]]:
    return matmul(x, weights.gate), matmul(x, weights.up)


def narrow(
    hidden: tuple[Float[Array, "*rows hidden"], Float[Array, "*rows hidden"]], weights: Experts, matmul: Matmul = matmul
) -> Float[Array, "*rows dim"]:
    return matmul(activate(*hidden), weights.down)


def activate(gate: Float[Array, "*rows hidden"], up: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
    return jax.nn.silu(gate) * up
