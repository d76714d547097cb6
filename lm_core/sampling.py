"""Sampling: the prompts in one pass, then a compiled loop of one token a step."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from lm_core.errors import require
from lm_core.mesh import fetch, load_rows
from lm_core.model import Inputs, Mode, ModelConfig, Variables
from lm_core.settings import Settings
from lm_core.trained import Trained


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    max_tokens: int = 256
    """The most new tokens in a sample."""
    temperature: float = 1.0
    """Divides the logits. 0 takes the likeliest token."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens."""
    top_p: float = 1.0
    """Draw only from the fewest tokens that hold this much probability."""
    seed: int = 0
    """The same seed gives the same samples."""

    def validate(self) -> None:
        self.require_positive("max_tokens", "top_k")
        self.require_nonnegative("temperature")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(0 <= self.seed < 2**32, f"seed must be from 0 to 2**32 - 1, not {self.seed}.")


class Sample(NamedTuple):
    text: str
    """What follows the prompt."""
    token_ids: list[int]
    """The new tokens, with the end token if it was drawn."""


class Generation(NamedTuple):
    samples: list[Sample]
    tokens_per_second: float
    """Counts prefill and decoding, not compiling."""


def draw(logits: Float[Array, " vocab"], key: PRNGKeyArray, sampling: Sampling) -> Int[Array, ""]:
    if sampling.temperature == 0:
        return jnp.argmax(logits)
    logits = (logits - logits.max()) / sampling.temperature
    if sampling.top_k is None and sampling.top_p == 1:
        return jax.random.categorical(key, logits)
    logits, tokens = jax.lax.top_k(logits, min(sampling.top_k or len(logits), len(logits)))
    probabilities = jax.nn.softmax(logits)
    is_kept = jnp.cumsum(probabilities) - probabilities < sampling.top_p
    return tokens[jax.random.categorical(key, jnp.where(is_kept, logits, -jnp.inf))]


class _Decoding(NamedTuple):
    drawn: Int[Array, ""]
    tokens: Int[Array, "batch max_tokens"]
    finished: Bool[Array, " batch"]
    next_inputs: Inputs
    cache: PyTree[Array]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _generate(
    config: ModelConfig, sampling: Sampling, vocab_size: int, end_id: int, variables: Variables, prompts: Inputs
) -> Int[Array, "batch max_tokens"]:
    batch, length = prompts.tokens.shape
    mode = Mode(decode_length=length + sampling.max_tokens)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(sampling.seed), jnp.arange(batch))

    def advance(state: _Decoding) -> _Decoding:
        inputs = state.next_inputs
        output, cache = config.build().apply({**variables, **state.cache}, inputs, mode, mutable=["cache"])
        logits = output.head(output.features[:, -1])[:, :vocab_size]  # Ids past the tokenizer's are padding.
        token = jax.vmap(lambda row, key: draw(row, jax.random.fold_in(key, state.drawn), sampling))(logits, keys)
        finished = state.finished | (token == end_id)
        documents = jnp.where(finished[:, None], 0, inputs.documents[:, -1:])
        following = Inputs(token[:, None], inputs.positions[:, -1:] + 1, documents, inputs.domains)
        return _Decoding(state.drawn + 1, state.tokens.at[:, state.drawn].set(token), finished, following, cache)

    tokens = jnp.zeros((batch, sampling.max_tokens), jnp.int32)
    state = advance(_Decoding(jnp.int32(0), tokens, ~prompts.is_real[:, -1], prompts, {}))
    return jax.lax.while_loop(lambda s: (s.drawn < sampling.max_tokens) & ~s.finished.all(), advance, state).tokens


def generate(model: Trained, prompts: Sequence[str], sampling: Sampling) -> Generation:
    require(prompts, "Ask for at least one sample.")
    tokenizer = model.tokenizer
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    rows = -(-len(prompts) // model.mesh.size) * model.mesh.size
    padded = _pad_left(encoded, rows)
    with jax.set_mesh(model.mesh):
        inputs = load_rows(lambda mine: jax.tree.map(lambda array: array[mine], padded), rows, model.mesh)
        static = model.config, sampling, tokenizer.vocab_size, tokenizer.end_id
        compiled = _generate.lower(*static, model.variables, inputs).compile()
        started = time.perf_counter()
        drawn = fetch(compiled(model.variables, inputs)).tolist()
        seconds = time.perf_counter() - started

    samples = []
    for ids in drawn[: len(prompts)]:
        ids = ids[: ids.index(tokenizer.end_id) + 1] if tokenizer.end_id in ids else ids
        samples.append(Sample(tokenizer.decode(ids), ids))
    return Generation(samples, sum(len(sample.token_ids) for sample in samples) / seconds)


def _pad_left(prompts: list[list[int]], rows: int) -> PyTree[np.ndarray]:
    """Prompts that all end in the last column. Widths are powers of two, so that few are ever compiled."""
    width = 1 << (max(map(len, prompts)) - 1).bit_length()
    tokens, positions, documents = np.zeros((3, rows, width), np.int32)
    for row, prompt in enumerate(prompts):
        place = row, slice(width - len(prompt), None)
        tokens[place], positions[place], documents[place] = prompt, np.arange(len(prompt)), 1
    return Inputs._make((tokens, positions, documents, np.zeros(rows, np.int32)))
