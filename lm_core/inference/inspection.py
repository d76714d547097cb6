"""What a model computes on one text, token by token."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from lm_core.data.batches import Batch
from lm_core.data.spelling import label
from lm_core.errors import require
from lm_core.inference.decoding import bucket
from lm_core.inference.forward import forward_batches
from lm_core.inference.trained import Trained
from lm_core.loss import token_losses
from lm_core.model import NO_DOMAIN, Inputs, Output
from lm_core.statistics import in_order

MAX_TOKENS = 8192


class Route(NamedTuple):
    experts: Int[np.ndarray, "tokens k"]
    weights: Float[np.ndarray, "tokens k"]


@dataclass(frozen=True, repr=False)
class Inspection:
    tokens: list[str]
    token_ids: list[int]
    logits: Float[np.ndarray, "tokens vocab"]
    """Row i predicts token i + 1."""
    losses: Float[np.ndarray, " tokens_after_the_first"]
    """Entry i is the loss of token i + 1, in nats."""
    hidden_states: list[Float[np.ndarray, "tokens dim"]]
    """Each layer's output. For a model that sows no "hidden", only what its head reads."""
    routes: dict[int, Route]
    """By the number of each sparse layer. A layer's further routers are among the intermediates."""
    intermediates: dict[str, dict[str, Any]]
    """Whatever else has a value per token in Linen's "intermediates", by name and then by layer."""


def inspect_text(model: Trained, text: str) -> Inspection:
    tokenizer, lookback = model.tokenizer, model.config.lookback
    ids = tokenizer.encode_prompt(text)
    require(len(ids) <= MAX_TOKENS, f"This text has {len(ids):,} tokens, and inspect takes {MAX_TOKENS:,}. Shorten it.")
    width = bucket(len(ids), 16)
    tokens, positions, documents = (
        np.pad(np.array(row, np.int32), (lookback, width - len(ids))) for row in (ids, range(len(ids)), [1] * len(ids))
    )
    targets = np.pad(np.array(ids[1:], np.int32), (0, width + 1 - len(ids)), constant_values=-1)
    row = Batch._make((Inputs._make((tokens, positions, documents, np.int32(NO_DOMAIN))), targets))

    def read(rows: Int[np.ndarray, " rows"]) -> Batch:
        return jax.tree.map(lambda array: np.stack([array] * len(rows)), row)

    [measured] = forward_batches(model, _measure, read, 1, length=width)
    logits, losses, features, sown = jax.tree.map(lambda array: array[0, -width:][: len(ids)], measured)
    hidden = [state.astype(np.float32) for _, state in in_order(sown.pop("hidden", {"features": features}))]
    firsts = {layer: sown["routes"].pop(layer) for layer in list(sown.get("routes", ())) if "#" not in layer}
    routes = {layer: Route(*route) for layer, route in in_order(firsts)}
    spelt = [label(tokenizer, id_) for id_ in ids]
    return Inspection(
        spelt,
        ids,
        logits[:, : tokenizer.vocab_size],
        losses[:-1],
        hidden,
        routes,
        {name: layers for name, layers in sown.items() if layers},
    )


def _measure(output: Output, batch: Batch) -> tuple[Any, ...]:
    shapes = batch.targets.shape, batch.inputs.tokens.shape
    per_token = {
        name: layers
        for name, layers in output.intermediates.items()
        if all(array.shape[:2] in shapes for array in jax.tree.leaves(layers))
    }
    return output.head(output.features), token_losses(output, batch.targets), output.features, per_token
