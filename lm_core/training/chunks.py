"""Many steps a dispatch, so that Python never keeps a small model waiting."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from lm_core.backend.compiler import batch_options
from lm_core.config import Config
from lm_core.data.batches import Batch, Layout, Windows, training_windows
from lm_core.data.store import Corpus
from lm_core.mesh import ROWS, load_rows
from lm_core.model import Statistics
from lm_core.placement import placed, shardings
from lm_core.training.step import Dials, TrainState, abstract_state, train_step

BLOCK_TOKENS = 2**17
"""About how many tokens of each device are read ahead at once."""

Step = Callable[[TrainState, Batch], tuple[TrainState, Statistics]]


def train_chunk(
    step: Step, layout: Layout, state: TrainState, sums: Statistics, block: Windows, last_step: Int[Array, ""]
) -> tuple[TrainState, Statistics]:
    """Trains up to `last_step`, or to a step that is not finite, adding each step's metrics to `sums`.

    The trip count is data, so chunks of every length run the same program and give the same bits.
    """
    steps = len(block.domains)
    batches = jax.vmap(layout.batch)(block)

    def advance(carry: tuple[TrainState, Statistics]) -> tuple[TrainState, Statistics]:
        state, sums = carry
        state, metrics = step(state, jax.tree.map(lambda x: x[state.step % steps], batches))
        return state, {name: sums[name] + value for name, value in metrics.items()}

    def goes_on(carry: tuple[TrainState, Statistics]) -> Bool[Array, ""]:
        state, sums = carry
        return (state.step < last_step) & jnp.isfinite(sums["train/loss"] + sums["train/gradient_norm"])

    return jax.lax.while_loop(goes_on, advance, (state, sums))


@functools.lru_cache(maxsize=8)
def _compile(
    config: Config, layout: Layout, mesh: Mesh, block: Windows
) -> tuple[jax.stages.Compiled, dict[str, np.ndarray]]:
    """`train_chunk` for blocks of this shape, and a zero for each of its metrics."""
    state = abstract_state(config, mesh)
    batch = jax.eval_shape(lambda block: layout.batch(jax.tree.map(lambda x: x[0], block)), block)
    batch = jax.tree.map(lambda array: placed(array, mesh, ROWS), batch)
    step = jax.jit(functools.partial(train_step, config))  # So that the two uses below share one trace.
    metrics = jax.eval_shape(step, state, batch, dials=Dials.of(config))[1]
    zero_sums = {name: np.zeros(value.shape, np.float32) for name, value in metrics.items()}

    def chunk(dials: Dials, *arguments: Any) -> tuple[TrainState, Statistics]:
        return train_chunk(functools.partial(step, dials=dials), layout, *arguments)

    jitted = jax.jit(chunk, out_shardings=(shardings(state), NamedSharding(mesh, P())), donate_argnums=1)
    return jitted.lower(Dials.of(config), state, zero_sums, block, np.int32(0)).compile(batch_options()), zero_sums


class Chunks:
    """Runs chunks of steps, while a thread reads the block of batches that comes next."""

    def __init__(self, config: Config, corpus: Corpus, layout: Layout, mesh: Mesh) -> None:
        self._config, self._corpus, self._layout, self._mesh = config, corpus, layout, mesh
        self._block_steps = max(1, BLOCK_TOKENS * mesh.size // config.tokens_per_step)
        self._reader = ThreadPoolExecutor(1)
        self._blocks: dict[int, Future[Windows]] = {0: self._reader.submit(self._read, 0)}
        self._dials = Dials.of(config)
        block = jax.tree.map(lambda x: placed(x, mesh, x.sharding.spec), self._blocks[0].result())
        undialled = replace(config, seed=0, optimizer=replace(config.optimizer, learning_rate=0.0, weight_decay=0.0))
        self._compiled, self.zero_sums = _compile(undialled, layout, mesh, block)

    def run(
        self, state: TrainState, sums: Mapping[str, Any], step: int, last_step: int
    ) -> tuple[TrainState, dict[str, Any]]:
        """Trains from `step` towards `last_step`, stopping early at the end of a block. Returns without waiting."""
        index = step // self._block_steps
        self._blocks = {i: self._blocks.get(i) or self._reader.submit(self._read, i) for i in (index, index + 1)}
        last_step = min(last_step, (index + 1) * self._block_steps)
        return self._compiled(self._dials, state, sums, self._blocks[index].result(), np.int32(last_step))

    def _read(self, index: int) -> Windows:
        steps = index * self._block_steps + np.arange(self._block_steps)

        def read(rows: Int[np.ndarray, " rows"]) -> Windows:
            numbers = steps[:, None] * self._config.batch_size + rows
            windows = training_windows(self._corpus, self._layout, self._config.seed, numbers.ravel())
            return jax.tree.map(lambda x: x.reshape(*numbers.shape, *x.shape[1:]), windows)

        return load_rows(read, self._config.batch_size, self._mesh, axis=1)
