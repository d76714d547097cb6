"""Probing a model with random tokens: is it still the model that was trained, and does it look ahead?"""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Int

from lm_core.data.batches import Batch, Windows
from lm_core.inference.forward import Read, forward_batches
from lm_core.inference.scoring import measure_losses
from lm_core.inference.trained import Trained
from lm_core.model import NO_DOMAIN, Inputs
from lm_core.placement import in_compute_dtype

GROUPS, PER_GROUP = 5, 32
"""The losses that are kept, from windows that share no token. A stored format depends on both."""
DOMAINS = 0, NO_DOMAIN, 0, NO_DOMAIN, 0
TOLERANCE = 1e-4
"""Of the losses' spread, or of one nat. Rounding in float32 costs a tenth of that or less."""


def probe(model: Trained, shaped_for: int | None = None) -> list[float]:
    """The losses of random tokens, computed in float32 from the weights as `octavo.load` holds them."""
    layout, count = model.layout, GROUPS * -(-PER_GROUP // model.seq_len)
    # NumPy promises never to change this generator's numbers.
    tokens = np.random.RandomState(0).randint(
        model.tokenizer.vocab_size, size=(count, layout.lookback + 1 + model.seq_len)
    )
    tokens[tokens == layout.end_id] = (layout.end_id + 1) % model.tokenizer.vocab_size
    tokens[::2, tokens.shape[1] // 8] = layout.end_id
    windows = Windows(tokens.astype(np.int32), np.repeat(np.array(DOMAINS, np.int32), count // GROUPS))

    def read(rows: Int[np.ndarray, " rows"]) -> Windows:
        return Windows(windows.tokens[rows], windows.domains[rows])

    losses = _float32_losses(model, read, count, shaped_for).reshape(GROUPS, -1)
    return losses[:, np.linspace(0, losses.shape[1] - 1, PER_GROUP).astype(int)].ravel().tolist()


def look_ahead(model: Trained, seed: int) -> str | None:
    """How later tokens move the losses of earlier ones, with these very weights and in a whole window."""
    rng, lookback, length = np.random.default_rng(seed), model.config.lookback, model.seq_len
    cuts, rows = [length // 2, *rng.integers(1, length, 2)] if length > 1 else [], 8 if length <= 512 else 4
    first, other, targets = rng.integers(model.tokenizer.vocab_size, size=(3, rows, lookback + length), dtype=np.int32)
    positions = np.broadcast_to(np.arange(lookback + length, dtype=np.int32), first.shape)

    def losses(seen: int) -> np.ndarray:
        tokens = np.where(positions < lookback + seen, first, other)
        inputs = Inputs._make((tokens, positions, np.ones_like(tokens), np.zeros(rows, np.int32)))
        batch = Batch._make((inputs, targets[:, lookback:]))
        return _float32_losses(model, lambda mine: jax.tree.map(lambda array: array[mine], batch), rows, None)

    expected = losses(length) if cuts else np.zeros(0)
    for seen in cuts:
        errors = np.sort(np.abs(losses(seen) - expected)[:, :seen].max(axis=1))
        if errors[-3] > 10 * TOLERANCE * max(1, expected.std()):  # Rounding may flip a router's choice in a row or two.
            return f"changing the tokens from position {seen} on moves the losses of earlier ones by {errors[-1]:.2g}"
    return None


def difference(before: list[float], after: list[float]) -> float:
    """In nats, or 0 if it is only rounding. That can flip a router's choice, so a few tokens and groups may differ."""
    errors = np.nan_to_num(np.abs(np.subtract(before, after)), nan=np.inf).reshape(GROUPS, -1)
    by_group = np.quantile(errors, 0.9, axis=1, method="higher")
    error = float(max(np.median(by_group), by_group[np.equal(DOMAINS, NO_DOMAIN)].min()))
    return error if error > TOLERANCE * max(1, float(np.std(before))) else 0.0


def is_probed_as_scored(model: Trained) -> bool:
    """Whether the probe needs no program of its own."""
    return model.config.dtype == "float32" and jax.default_backend() == "cpu"


def _float32_losses(model: Trained, read: Read, count: int, shaped_for: int | None) -> np.ndarray:
    if model.config.dtype != "float32":
        with jax.set_mesh(model.mesh):
            variables = model.variables if model.offloaded or _is_cast(model) else _cast(model.config, model.variables)
        config = dataclasses.replace(model.config, dtype="float32")
        model, shaped_for = dataclasses.replace(model, config=config, variables=variables), None
    # An accelerator rounds the operands of a part's own matmuls unless it is told not to.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        batches = forward_batches(model, measure_losses, read, count, shaped_for=shaped_for)
        return np.concatenate([losses for losses, _ in batches])


_cast = jax.jit(in_compute_dtype, static_argnums=0)


def _is_cast(model: Trained) -> bool:
    like = jax.eval_shape(functools.partial(in_compute_dtype, model.config), model.variables)
    return jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, like, model.variables))
