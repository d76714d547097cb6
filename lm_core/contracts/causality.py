"""A prediction depends only on the earlier tokens of its own document, whether it is scored or decoded."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from lm_core.backend.caches import until_code_changes
from lm_core.backend.compiler import quick_jit
from lm_core.backend.programs import run
from lm_core.contracts.tiny import END, LENGTH, VOCAB, as_windows, layout_of, random_tokens, random_variables
from lm_core.data.batches import Windows
from lm_core.data.tokenizer import character_tokenizer
from lm_core.inference.decoding import next_logits
from lm_core.inference.probe import look_ahead
from lm_core.inference.trained import Trained
from lm_core.model import NO_DOMAIN, Inputs, Mode, ModelConfig, Variables
from lm_core.placement import arrange

TOLERANCE = 1e-4
"""Of the largest logit."""
LONGEST = 1024


def looks_ahead(model: ModelConfig, training: bool = False) -> str | None:
    logits, tokens, others = _logits(model, training), random_tokens(model, 0), random_tokens(model, 1)
    expected = logits(tokens)
    for seen in range(1, LENGTH):
        cut = model.lookback + seen
        changed = np.concatenate([tokens[:, :cut], others[:, cut:]], axis=1)
        changed[1::2, cut] = END
        if error := _error(logits(changed)[:, :seen], expected[:, :seen]):
            return f"changing later tokens moves the logits of earlier ones by {error:.2g}"
    return None


def looks_far_ahead(model: ModelConfig, seq_len: int) -> str | None:
    """In rows as long as those of the run."""
    tokenizer = character_tokenizer(map(chr, range(1, min(VOCAB, model.vocab_size or VOCAB))))
    return look_ahead(Trained(model, random_variables(model), tokenizer, _one_device(), min(seq_len, LONGEST)), seed=0)


def looks_across_documents(model: ModelConfig, training: bool = False) -> str | None:
    logits, tokens, changed = _logits(model, training), random_tokens(model, 0), random_tokens(model, 1)
    tokens[:, model.lookback + LENGTH // 2] = END
    changed[:, model.lookback + LENGTH // 2 :] = tokens[:, model.lookback + LENGTH // 2 :]
    error = _error(logits(changed)[:, LENGTH // 2 :], logits(tokens)[:, LENGTH // 2 :])
    return f"changing one document moves the logits of the next by {error:.2g}" if error else None


def looks_across_rows(model: ModelConfig, training: bool = False) -> str | None:
    logits, tokens = _logits(model, training), random_tokens(model, 0)
    expected = logits(tokens)
    for row in range(len(tokens)):
        changed = random_tokens(model, 1)
        changed[row] = tokens[row]
        if error := _error(logits(changed)[row], expected[row]):
            return f"changing other rows of the batch moves a row's logits by {error:.2g}"
    return None


def decodes_differently(model: ModelConfig) -> str | None:
    """Two prompts of different lengths, and then one token at a time, as `sample` runs them."""
    windows, variables, width, starts = random_tokens(model, 0), random_variables(model), 6, np.array([[0], [3]])
    windows[:, : model.lookback + 1] = END
    expected = _logits(model, False)(windows)
    index = np.arange(LENGTH, dtype=np.int32)[None] - starts.astype(np.int32)
    positions, documents = np.maximum(index, 0), (index >= 0).astype(np.int32)
    tokens = np.take_along_axis(windows[:2, model.lookback :], positions, axis=1)

    mesh, mode, cache = _one_device(), Mode(decode_length=LENGTH), Variables()
    for end in range(width, LENGTH + 1):
        columns = slice(0 if end == width else end - 1, end)
        arrays = *(array[:, columns] for array in (tokens, positions, documents)), np.full(2, NO_DOMAIN, np.int32)
        logits, cache = run(next_logits, mesh, (model, mode), cache, variables, Inputs._make(arrays))
        if error := _error(np.asarray(logits), expected[[0, 1], positions[:, end - 1]]):
            where = "after a prompt with padding before it" if end == width else "of a token decoded from the cache"
            return f'the logits {where} are off by {error:.2g}. Keep the past in the "cache" collection'
    return None


@until_code_changes(4)
def _logits(model: ModelConfig, training: bool) -> Callable[[Int[np.ndarray, "rows width"]], np.ndarray]:
    @quick_jit
    def forward(variables: Variables, windows: Windows) -> Float[Array, "rows length vocab"]:
        inputs, key = layout_of(model).batch(windows).inputs, jax.random.key(0) if training else None
        output, _ = model.forward(variables, inputs, Mode(training), key, model.STATE if training else ())
        return output.head(output.features)

    def logits(tokens: Int[np.ndarray, "rows width"]) -> np.ndarray:
        with jax.set_mesh(None):
            return np.asarray(forward(random_variables(model), as_windows(tokens)))

    return logits


def _one_device() -> Mesh:
    return arrange(jax.local_devices()[:1], (1, 1, 1))


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """0 if it is only rounding. A model may rule tokens out with -inf."""
    if np.isnan(expected).any():
        raise FloatingPointError("the logits are NaN")
    is_finite = np.isfinite(expected)
    error = float(np.nan_to_num(np.abs(actual[is_finite] - expected[is_finite]), nan=np.inf).max())
    return error if error > TOLERANCE * np.abs(expected[is_finite]).clip(max=100).max() else 0.0
