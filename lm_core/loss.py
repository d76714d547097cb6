"""The one loss of every model: each target's negative log-probability, in nats."""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from lm_core.mesh import ROWS, on_each_device
from lm_core.model import Head, Output

MAX_LOGITS = 2**25
"""The most logits that a device holds at once, 128 MB, unless the head itself is larger."""


Chunks = tuple[Float[Array, "chunks tokens dim"], Int[Array, "chunks tokens"]]
"""Features and their targets."""


def token_losses(output: Output, targets: Int[Array, "batch predictions"]) -> Float[Array, "batch predictions"]:
    """Negative targets are padding, and cost 0."""

    def local(head: Head, features: Array, targets: Array) -> Array:
        losses = jax.lax.map(lambda chunk: _cross_entropy(head, *chunk), _chunks(head, features, targets))
        return losses.ravel()[: targets.size].reshape(targets.shape)

    return on_each_device(local, P(), ROWS, ROWS)(output.head, output.features, targets)


def total_loss(output: Output, targets: Int[Array, "batch predictions"]) -> Float[Array, ""]:
    """The sum of `token_losses`, whose gradient neither keeps the logits nor computes them again."""

    def local(head: Head, features: Array, targets: Array) -> Array:
        features, targets = _chunks(head, features, targets)
        if len(targets) == 1:
            return _cross_entropy(head, features[0], targets[0]).sum(keepdims=True)
        return _sum_over_chunks(head, features, targets)[None]

    return on_each_device(local, P(), ROWS, ROWS)(output.head, output.features, targets).sum()


def chunk_tokens(vocab_size: int, dim: int) -> int:
    """Every chunk reads the head and adds to its gradient, so smaller chunks than that would only cost time."""
    return max(MAX_LOGITS // vocab_size, dim)


def _chunks(
    head: Head, features: Float[Array, "batch predictions dim"], targets: Int[Array, "batch predictions"]
) -> Chunks:
    chunks, dim = -(-targets.size // chunk_tokens(*head.weight.shape)), features.shape[-1]
    padding = -targets.size % chunks
    return (
        jnp.pad(features.reshape(-1, dim), ((0, padding), (0, 0))).reshape(chunks, -1, dim),
        jnp.pad(targets.ravel(), (0, padding), constant_values=-1).reshape(chunks, -1),
    )


def _cross_entropy(
    head: Head, features: Float[Array, "tokens dim"], targets: Int[Array, " tokens"]
) -> Float[Array, " tokens"]:
    return jnp.where(targets >= 0, _surprise(head(features), targets), 0)


def _surprise_forward(
    logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"]
) -> tuple[Float[Array, " tokens"], PyTree[Array]]:
    normaliser = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    chosen = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")
    return (normaliser - chosen)[:, 0], (logits, normaliser, targets)


def _surprise_backward(saved: PyTree[Array], dloss: Float[Array, " tokens"]) -> tuple[Array, None]:
    """Softmax minus one-hot, in one pass. Autodiff would keep a second array like the logits, and scatter into it."""
    logits, normaliser, targets = saved
    return (jnp.exp(logits - normaliser) - jax.nn.one_hot(targets, logits.shape[1])) * dloss[:, None], None


_surprise = jax.custom_vjp(lambda *arguments: _surprise_forward(*arguments)[0])
_surprise.defvjp(_surprise_forward, _surprise_backward)


def _sum_and_gradients(
    head: Head, features: Float[Array, "chunks tokens dim"], targets: Int[Array, "chunks tokens"]
) -> tuple[Float[Array, ""], PyTree[Array]]:
    """The gradient of a sum is known up to a factor, so each chunk's is taken while its logits are at hand."""

    def add(dhead: Head, chunk: tuple[Array, Array]) -> PyTree[Array]:
        loss, (part, dfeatures) = jax.value_and_grad(lambda *all_: _cross_entropy(*all_).sum(), (0, 1))(head, *chunk)
        return optax.tree.add(dhead, part), (loss, dfeatures)

    dhead, (losses, dfeatures) = jax.lax.scan(add, optax.tree.zeros_like(head), (features, targets))
    return losses.sum(), (dhead, dfeatures)


_sum_over_chunks = jax.custom_vjp(lambda *arguments: _sum_and_gradients(*arguments)[0])
_sum_over_chunks.defvjp(
    _sum_and_gradients,
    lambda gradients, factor: (*jax.tree.map(lambda g: (factor * g).astype(g.dtype), gradients), None),
)
