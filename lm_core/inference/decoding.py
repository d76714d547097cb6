"""Decoding one batch: the prompts in one pass, then a compiled loop of one token per step."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from lm_core.backend.programs import run
from lm_core.inference.drawing import Rule, draw
from lm_core.inference.trained import Trained
from lm_core.mesh import fetch, split_rows
from lm_core.model import Inputs, Mode, ModelConfig, Variables
from lm_core.placement import abstract_variables

CHUNK = 64
"""The most steps in one call of the loop."""
MIN_CACHE = 256
NO_TOKEN = -1
NOT_FINITE = -2
"""Drawn in place of a token from logits that hold NaN or infinity."""


class Job(NamedTuple):
    rule: Rule
    seed: Int[ArrayLike, ""]
    first_sample: Int[ArrayLike, ""]
    """A sample's number decides its random draws, whichever batch it is in."""
    stop_ids: Int[ArrayLike, " stops"]


class Cursor(NamedTuple):
    inputs: Inputs
    """The tokens just drawn, which the model reads next. A sample that has ended is padding."""
    drawn: Int[Array, ""]


def bucket(size: int, smallest: int = 1) -> int:
    """Sizes are powers of two, so that few are ever compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


def decode(
    model: Trained, prompts: Inputs, job: Job, max_tokens: int, chunk: int, *, shares_prefill: bool
) -> Iterator[np.ndarray]:
    """Yields new tokens `[batch, steps]`, at most `chunk` steps at a time. After its end, a row holds `NO_TOKEN`."""
    config, mesh, vocab_size, width = model.config, model.mesh, model.tokenizer.vocab_size, prompts.tokens.shape[1]
    room = bucket(width + min(max_tokens, MIN_CACHE), MIN_CACHE)
    mode = Mode(decode_length=room)
    cache: Variables = {}
    cursor, drawn, is_running = Cursor(prompts, cast(Array, np.int32(0))), 0, True
    while drawn < max_tokens and is_running:
        if width + drawn > room:
            room *= 2
            mode, cache = _grow(model, prompts, mode, cache, room)
        if model.offloaded or not drawn:
            if model.offloaded:
                logits, cache = model.offloaded.run(next_logits, (config, mode), cache, model.variables, cursor.inputs)
            else:
                prefill = _forward_first_row if shares_prefill and mesh.size == 1 else next_logits
                logits, cache = run(prefill, mesh, (config, mode), cache, model.variables, cursor.inputs)
            cursor, tokens = run(_pick, mesh, (vocab_size,), (), logits, cursor, job)
        else:
            steps = np.int32(min(chunk, max_tokens - drawn, room + 1 - width - drawn))
            cache, cursor, tokens = run(
                _loop, mesh, (config, mode, vocab_size), cache, model.variables, cursor, job, steps
            )
        with jax.set_mesh(mesh):
            tokens, documents, total = fetch((tokens, cursor.inputs.documents, cursor.drawn))
        if (tokens == NOT_FINITE).any():
            raise model.not_finite()
        yield tokens[:, : total - drawn]
        drawn, is_running = int(total), documents.any()


def next_logits(
    config: ModelConfig, mode: Mode, cache: Variables, variables: Variables, inputs: Inputs
) -> tuple[Float[Array, "batch vocab"], Variables]:
    output, updated = config.forward({**variables, **cache}, inputs, mode, mutable=["cache"])
    return output.head(output.features[:, -1]), updated


def _forward_first_row(
    config: ModelConfig, mode: Mode, cache: Variables, variables: Variables, inputs: Inputs
) -> tuple[Float[Array, "batch vocab"], Variables]:
    """`next_logits` for rows that are all alike."""
    forward = functools.partial(next_logits, config, mode, cache, variables)
    first, every = forward(jax.tree.map(lambda rows: rows[:1], inputs)), jax.eval_shape(forward, inputs)
    return jax.tree.map(lambda one, like: jnp.broadcast_to(one, like.shape), first, every)


def _pick(
    vocab_size: int, _: tuple[()], logits: Float[Array, "batch vocab"], cursor: Cursor, job: Job
) -> tuple[Cursor, Int[Array, "batch 1"]]:
    def draw_row(row: Float[Array, " vocab"], sample: Int[Array, ""]) -> Int[Array, ""]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(job.seed), sample), cursor.drawn)
        row = row[:vocab_size]  # Ids past the tokenizer's are padding.
        # A model may rule tokens out with minus infinity, as long as one is left.
        is_usable = jnp.isfinite(row.max())
        return jnp.where(is_usable, draw(row, key, job.rule), NOT_FINITE)

    last = cursor.inputs
    tokens = jax.vmap(draw_row)(logits, jnp.arange(len(logits)) + job.first_sample)[:, None]
    documents = jnp.where(jnp.isin(tokens, job.stop_ids), 0, last.documents[:, -1:])
    following = jax.tree.map(split_rows, Inputs(tokens, last.positions[:, -1:] + 1, documents, last.domains))
    return Cursor(following, cursor.drawn + 1), jnp.where(last.is_real[:, -1:], tokens, NO_TOKEN)


def _loop(
    config: ModelConfig,
    mode: Mode,
    vocab_size: int,
    cache: Variables,
    variables: Variables,
    start: Cursor,
    job: Job,
    steps: Int[Array, ""],
) -> tuple[Variables, Cursor, Int[Array, "batch chunk"]]:
    def goes_on(state: tuple[Variables, Cursor, Array]) -> Array:
        return (state[1].drawn < start.drawn + steps) & state[1].inputs.is_real.any()

    def step(state: tuple[Variables, Cursor, Array]) -> tuple[Variables, Cursor, Array]:
        cache, cursor, tokens = state
        logits, cache = next_logits(config, mode, cache, variables, cursor.inputs)
        following, token = _pick(vocab_size, (), logits, cursor, job)
        return cache, following, jax.lax.dynamic_update_slice_in_dim(tokens, token, cursor.drawn - start.drawn, 1)

    return jax.lax.while_loop(goes_on, step, (cache, start, jnp.full((len(start.inputs.tokens), CHUNK), NO_TOKEN)))


def _grow(model: Trained, prompts: Inputs, mode: Mode, cache: Variables, room: int) -> tuple[Mode, Variables]:
    """The cache grows with the samples, so a high `max_tokens` costs nothing until it is used."""
    longer = Mode(decode_length=room)
    with jax.set_mesh(model.mesh):
        forward = functools.partial(next_logits, model.config, longer, {})
        like = jax.eval_shape(forward, abstract_variables(model.config, model.mesh), prompts)[1]
    old, new = (tuple(array.shape for array in jax.tree.leaves(tree)) for tree in (cache, like))
    if old == new:  # As with a sliding window.
        return mode, cache
    return longer, run(_pad_to, model.mesh, (new,), (), cache)


def _pad_to(shapes: tuple[tuple[int, ...], ...], _: tuple[()], cache: Variables) -> Variables:
    arrays, structure = jax.tree.flatten(cache)
    padded = [
        jnp.zeros(shape, array.dtype).at[tuple(map(slice, array.shape))].set(array)
        for array, shape in zip(arrays, shapes, strict=True)
    ]
    return jax.tree.unflatten(structure, padded)
