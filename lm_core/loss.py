"""The one loss of every model: each target's negative log-probability, in nats."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lm_core.mesh import ROWS, on_each_device
from lm_core.model import Head, Output

MAX_LOGITS = 2**25
"""The most logits that a device holds at once, 128 MB, unless the head itself is larger."""


def token_losses(output: Output, targets: Int[Array, "batch predictions"]) -> Float[Array, "batch predictions"]:
    """Negative targets are padding, and cost 0."""
    return on_each_device(_chunked_losses, P(), ROWS, ROWS)(output.head, output.features, targets)


def chunk_tokens(vocab_size: int, dim: int) -> int:
    """Every chunk reads the head and adds to its gradient, so smaller chunks than that would only cost time."""
    return max(MAX_LOGITS // vocab_size, dim)


def _chunked_losses(
    head: Head, features: Float[Array, "batch predictions dim"], targets: Int[Array, "batch predictions"]
) -> Float[Array, "batch predictions"]:
    count, dim = targets.size, features.shape[-1]
    features, flat_targets = features.reshape(count, dim), targets.ravel()
    chunks = -(-count // chunk_tokens(*head.weight.shape))
    if chunks == 1:
        return _cross_entropy(head, features, flat_targets).reshape(targets.shape)

    padding = -count % chunks
    features = jnp.pad(features, ((0, padding), (0, 0))).reshape(chunks, -1, dim)
    flat_targets = jnp.pad(flat_targets, (0, padding), constant_values=-1).reshape(chunks, -1)
    # The backward pass computes each chunk's logits again, so that none are kept.
    losses = jax.lax.map(jax.checkpoint(lambda chunk: _cross_entropy(head, *chunk)), (features, flat_targets))
    return losses.ravel()[:count].reshape(targets.shape)


def _cross_entropy(
    head: Head, features: Float[Array, "tokens dim"], targets: Int[Array, " tokens"]
) -> Float[Array, " tokens"]:
    logits = head(features)
    # A masked sum, because the gradient of a gather is a scatter, which is slow everywhere.
    chosen = jnp.where(targets[:, None] == jnp.arange(logits.shape[1])[None], logits, 0).sum(axis=1)
    return jnp.where(targets >= 0, jax.nn.logsumexp(logits, axis=1) - chosen, 0)
