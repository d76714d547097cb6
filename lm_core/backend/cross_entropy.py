"""Softmax cross-entropy with a hand-written gradient. To change what training minimises, add a `LossTerm`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree


def _forward(
    logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"]
) -> tuple[Float[Array, " tokens"], PyTree[Array]]:
    # `_backward` does not follow an edit here. `octavo check` and `train` compare the two.
    normaliser = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    chosen = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")
    return (normaliser - chosen)[:, 0], (logits, normaliser, targets)


def _backward(saved: PyTree[Array], dloss: Float[Array, " tokens"]) -> tuple[Array, None]:
    """Softmax minus one-hot, in one pass. Autodiff would keep a second array like the logits, and scatter into it."""
    logits, normaliser, targets = saved
    return (jnp.exp(logits - normaliser) - jax.nn.one_hot(targets, logits.shape[1])) * dloss[:, None], None


softmax_cross_entropy = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
softmax_cross_entropy.defvjp(_forward, _backward)
