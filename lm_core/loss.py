"""The loss of every model: each target's negative log-probability in nats, and any terms that training adds to it."""

import abc
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from lm_core.backend.cross_entropy import softmax_cross_entropy
from lm_core.errors import require
from lm_core.mesh import ROWS, on_each_device
from lm_core.model import Head, Output
from lm_core.settings import Part

MAX_LOGITS = 2**25
"""The most logits that a device holds at once, 128 MB, unless the head itself is larger."""


@dataclass(frozen=True, kw_only=True)
class LossTerm(Part, abc.ABC):
    """An extra term of the training objective, under `losses`. It never counts in a reported loss."""

    @abc.abstractmethod
    def loss(self, logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
        """One value per token, from that token's logits alone: they come in chunks, and from several devices."""


def token_losses(output: Output, targets: Int[Array, "batch predictions"]) -> Float[Array, "batch predictions"]:
    """Negative targets are padding, and cost 0."""

    def of_chunk(head: Head, features: Array, targets: Array) -> Array:
        return jnp.where(targets >= 0, softmax_cross_entropy(head(features), targets), 0)

    def local(head: Head, features: Array, targets: Array) -> Array:
        losses = jax.lax.map(lambda chunk: of_chunk(head, *chunk), _chunks(head, features, targets))
        return losses.ravel()[: targets.size].reshape(targets.shape)

    return on_each_device(local, P(), ROWS, ROWS)(output.head, output.features, targets)


def total_loss(
    output: Output, targets: Int[Array, "batch predictions"], terms: tuple[LossTerm, ...] = ()
) -> tuple[Float[Array, ""], Float[Array, " parts"]]:
    """The sum over the tokens to differentiate, and its parts to log: the cross-entropy, and then each term."""

    def local(head: Head, features: Array, targets: Array) -> PyTree[Array]:
        features, targets = _chunks(head, features, targets)
        if len(targets) == 1:
            total, parts = _chunk_loss(terms, head, features[0], targets[0])
        else:
            total, parts = _sum_over_chunks(terms, head, features, targets)
        return total[None], parts[None]

    totals, parts = on_each_device(local, P(), ROWS, ROWS)(output.head, output.features, targets)
    return totals.sum(), jax.lax.stop_gradient(parts).sum(axis=0)


def chunk_tokens(vocab_size: int, dim: int) -> int:
    """Every chunk reads the head and adds to its gradient, so smaller chunks than that would only cost time."""
    return max(MAX_LOGITS // vocab_size, dim)


def _chunk_loss(
    terms: tuple[LossTerm, ...], head: Head, features: Float[Array, "tokens dim"], targets: Int[Array, " tokens"]
) -> tuple[Float[Array, ""], Float[Array, " parts"]]:
    logits = head(features)
    losses = [softmax_cross_entropy(logits, targets), *(term.loss(logits, jnp.maximum(targets, 0)) for term in terms)]
    for term, loss in zip(terms, losses[1:], strict=True):
        require(jnp.shape(loss) == targets.shape, f"{type(term).__name__}.loss must return one value per token.")
    parts = [jnp.where(targets >= 0, loss, 0).sum() for loss in losses]
    return sum(parts[1:], parts[0]), jnp.stack(parts)


def _chunks(
    head: Head, features: Float[Array, "batch predictions dim"], targets: Int[Array, "batch predictions"]
) -> tuple[Float[Array, "chunks tokens dim"], Int[Array, "chunks tokens"]]:
    chunks, dim = -(-targets.size // chunk_tokens(*head.weight.shape)), features.shape[-1]
    padding = -targets.size % chunks
    return (
        jnp.pad(features.reshape(-1, dim), ((0, padding), (0, 0))).reshape(chunks, -1, dim),
        jnp.pad(targets.ravel(), (0, padding), constant_values=-1).reshape(chunks, -1),
    )


def _sum_and_gradients(
    terms: tuple[LossTerm, ...],
    head: Head,
    features: Float[Array, "chunks tokens dim"],
    targets: Int[Array, "chunks tokens"],
) -> PyTree[Array]:
    """The gradient of a sum is known up to a factor, so each chunk's is taken while its logits are at hand."""
    differentiate = jax.value_and_grad(functools.partial(_chunk_loss, terms), (0, 1), has_aux=True)

    def add(dhead: Head, chunk: tuple[Array, Array]) -> PyTree[Array]:
        sums, (part, dfeatures) = differentiate(head, *chunk)
        return optax.tree.add(dhead, part), (sums, dfeatures)

    dhead, ((totals, parts), dfeatures) = jax.lax.scan(add, optax.tree.zeros_like(head), (features, targets))
    return (totals.sum(), parts.sum(axis=0)), (dhead, dfeatures)


def _scale_gradients(_: tuple[LossTerm, ...], gradients: PyTree[Array], dsums: tuple[Array, Array]) -> PyTree[Array]:
    return *jax.tree.map(lambda gradient: (dsums[0] * gradient).astype(gradient.dtype), gradients), None


_sum_over_chunks = jax.custom_vjp(lambda *arguments: _sum_and_gradients(*arguments)[0], nondiff_argnums=(0,))
_sum_over_chunks.defvjp(_sum_and_gradients, _scale_gradients)
