"""The model and the tokens that contracts are tested on."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Int

from lm_core.backend.caches import until_code_changes
from lm_core.backend.compiler import quick_jit
from lm_core.data.batches import Layout, Windows
from lm_core.model import NO_DOMAIN, ModelConfig, Variables

VOCAB, ROWS, LENGTH, END = 64, 8, 24, 0


def tiny_model(model: ModelConfig, max_layers: int = 2) -> ModelConfig:
    """Or the model at its own size, if a part of it cannot shrink."""
    try:
        tiny = replace(model.shrunk(max_layers), vocab_size=VOCAB, dtype="float32").resolve(VOCAB, LENGTH)
        return tiny if tiny.declared else model
    except Exception:  # If the size was not the cause, the same error comes again.
        return replace(model, dtype="float32").resolve(min(VOCAB, model.vocab_size or VOCAB), LENGTH)


@until_code_changes(4)
def random_variables(model: ModelConfig) -> Variables:
    """Noise on every parameter, since a gate that starts at zero would hide all that lies behind it."""
    rng = np.random.default_rng(0)
    with jax.set_mesh(None):
        variables = jax.device_get(quick_jit(lambda: nn.unbox(model.init(jax.random.key(0))))())

    def disturb(array: np.ndarray) -> np.ndarray:
        scale = array.shape[-1] ** -0.5 if array.ndim > 1 else 0.1
        return (array + scale * rng.standard_normal(array.shape)).astype(array.dtype)

    return {**variables, "params": jax.tree.map(disturb, variables["params"])}


def layout_of(model: ModelConfig) -> Layout:
    return Layout(LENGTH, model.lookback, END, END)


def random_tokens(model: ModelConfig, seed: int) -> Int[np.ndarray, "rows width"]:
    """Windows without an end token."""
    shape = ROWS, model.lookback + 1 + LENGTH
    return np.random.default_rng(seed).integers(1, min(VOCAB, model.vocab_size or VOCAB), shape, np.int32)


def as_windows(tokens: Int[np.ndarray, "rows width"]) -> Windows:
    """The first two rows have no domain, as prompts have none."""
    return Windows(tokens, np.array([NO_DOMAIN] * 2 + list(range(ROWS - 2)), np.int32))
