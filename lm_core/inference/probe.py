"""A model's outputs on a fixed input. Where its code has changed, they decide whether it is still the same model."""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Int

from lm_core.data.batches import Windows
from lm_core.inference.forward import forward_batches
from lm_core.inference.scoring import measure_losses
from lm_core.inference.trained import Trained
from lm_core.model import NO_DOMAIN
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

    if model.config.dtype != "float32":
        with jax.set_mesh(model.mesh):
            variables = model.variables if model.offloaded or _is_cast(model) else _cast(model.config, model.variables)
        config = dataclasses.replace(model.config, dtype="float32")
        model, shaped_for = dataclasses.replace(model, config=config, variables=variables), None
    # An accelerator rounds the operands of a part's own matmuls unless it is told not to.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        batches = forward_batches(model, measure_losses, read, count, shaped_for=shaped_for)
        losses = np.concatenate([losses for losses, _ in batches]).reshape(GROUPS, -1)
    return losses[:, np.linspace(0, losses.shape[1] - 1, PER_GROUP).astype(int)].ravel().tolist()


def difference(before: list[float], after: list[float]) -> float:
    """In nats, or 0 if it is only rounding. That can flip a router's choice, so a few tokens and groups may differ."""
    errors = np.nan_to_num(np.abs(np.subtract(before, after)), nan=np.inf).reshape(GROUPS, -1)
    by_group = np.quantile(errors, 0.9, axis=1, method="higher")
    error = float(max(np.median(by_group), by_group[np.equal(DOMAINS, NO_DOMAIN)].min()))
    return error if error > TOLERANCE * max(1, float(np.std(before))) else 0.0


_cast = jax.jit(in_compute_dtype, static_argnums=0)


def _is_cast(model: Trained) -> bool:
    like = jax.eval_shape(functools.partial(in_compute_dtype, model.config), model.variables)
    return jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, like, model.variables))
