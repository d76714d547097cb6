"""Many steps per dispatch, so that Python never keeps a small model waiting."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from lm_core.backend import hosts
from lm_core.backend.caches import on_code_change
from lm_core.backend.compiler import batch_options
from lm_core.config import Config
from lm_core.data.batches import Batch, Layout, Windows, training_windows
from lm_core.data.store import Corpus
from lm_core.errors import Diverged
from lm_core.mesh import ROWS, load_rows
from lm_core.optimizer import TrainState
from lm_core.placement import placed, shardings
from lm_core.runs.checkpoints import Progress
from lm_core.statistics import Maximum, Statistics
from lm_core.training.state import abstract_state

BLOCK_TOKENS = 2**17
"""About how many tokens of each device are read ahead at once."""
CHUNK_SECONDS = 3.0
KEPT_PROGRAMS = 8

Step = Callable[[Config, TrainState, Batch], tuple[TrainState, Statistics]]
Sums = dict[str, Any]
"""Each metric added up since the last log; for a `Maximum`, its largest value."""

_programs: dict[Any, tuple[jax.stages.Compiled, Sums]] = {}
on_code_change.append(_programs.clear)


class Chunks:
    """Runs `train_step` in a compiled loop, while a thread reads the block of batches that comes next."""

    def __init__(self, train_step: Step, config: Config, corpus: Corpus, layout: Layout, mesh: Mesh) -> None:
        self._config, self._corpus, self._layout, self._mesh = config, corpus, layout, mesh
        self._block_steps = max(1, BLOCK_TOKENS * mesh.size // config.tokens_per_step)
        self._reader = ThreadPoolExecutor(1)
        self._blocks: dict[int, Future[Windows]] = {0: self._reader.submit(self._read, 0)}
        self._length, self._timed_steps, self._timed_seconds = 1, 0, 0.0
        self._swept = _swept_settings(config)
        block = jax.tree.map(lambda x: placed(x, mesh, x.sharding.spec), self._blocks[0].result())
        with jax.set_mesh(mesh):
            self._compiled, self.zero_sums = _program(train_step, config, layout, mesh, block)

    def launch(self, state: TrainState, sums: Sums) -> tuple[TrainState, Sums]:
        """Starts about `CHUNK_SECONDS` of steps, and none past the next step that has something due."""
        config, first = self._config, int(state.step)
        index = first // self._block_steps
        intervals = filter(None, (config.log_every, config.eval_every, config.checkpoint_every, config.keep_every))
        ends = [config.steps, first + self._length, (index + 1) * self._block_steps]
        ends += [first + every - first % every for every in intervals]
        ends += [config.profile_step - 1, config.profile_step] if config.profile_step else []
        self._launched = first, time.perf_counter()
        self._blocks = {i: self._blocks.get(i) or self._reader.submit(self._read, i) for i in (index, index + 1)}
        last = np.int32(min(end for end in ends if end > first))
        return self._compiled(self._swept, state, sums, self._blocks[index].result(), last)

    def wait(self, state: TrainState, sums: Sums) -> int:
        """The step that the launched chunk reached."""
        require_finite_sums(state, sums)
        steps, seconds = int(state.step) - self._launched[0], time.perf_counter() - self._launched[1]
        self._length = min(hosts.gather(max(1, int(CHUNK_SECONDS * steps / seconds))))
        self._timed_steps += steps
        self._timed_seconds += seconds
        return int(state.step)

    def take_speed(self) -> float | None:
        """Steps per second since the last call."""
        speed = self._timed_steps / self._timed_seconds if self._timed_steps else None
        self._timed_steps, self._timed_seconds = 0, 0.0
        return speed

    def resumed_sums(self, progress: Progress, step: int) -> Sums:
        """A metric that is newer than the stored sums has no mean, and is left out of the next log."""
        if progress.logged_step == step:
            return self.zero_sums
        stored = {name: np.asarray(total, np.float32) for name, total in progress.sums.items()}
        return {
            name: stored[name] if name in stored and stored[name].shape == zero.shape else np.full_like(zero, np.nan)
            for name, zero in self.zero_sums.items()
        }

    def _read(self, index: int) -> Windows:
        steps = index * self._block_steps + np.arange(self._block_steps)

        def read(rows: Int[np.ndarray, " rows"]) -> Windows:
            numbers = steps[:, None] * self._config.batch_size + rows
            windows = training_windows(self._corpus, self._layout, self._config.seed, numbers.ravel())
            return jax.tree.map(lambda x: x.reshape(*numbers.shape, *x.shape[1:]), windows)

        return load_rows(read, self._config.batch_size, self._mesh, axis=1)


def require_finite_sums(state: TrainState, sums: Sums) -> None:
    if not math.isfinite(float(sums["train/loss"]) + float(sums["train/gradient_norm"])):
        raise Diverged(int(state.step))


def train_chunk(
    step: Callable[..., Any], layout: Layout, state: TrainState, sums: Sums, block: Windows, last_step: Int[Array, ""]
) -> tuple[TrainState, Sums]:
    """Trains up to `last_step`, or to a step that is not finite, adding each step's metrics to `sums`.

    The trip count is data, so chunks of every length run the same program and give the same bits.
    """
    steps = len(block.domains)
    batches = jax.vmap(layout.batch)(block)

    def advance(carry: tuple[TrainState, Sums]) -> tuple[TrainState, Sums]:
        state, sums = carry
        state, metrics = step(state, jax.tree.map(lambda x: x[state.step % steps], batches))
        return state, {
            name: jnp.maximum(sums[name], value) if isinstance(name, Maximum) else sums[name] + value
            for name, value in metrics.items()
        }

    def goes_on(carry: tuple[TrainState, Sums]) -> Bool[Array, ""]:
        state, sums = carry
        return (state.step < last_step) & jnp.isfinite(sums["train/loss"] + sums["train/gradient_norm"])

    return jax.lax.while_loop(goes_on, advance, (state, sums))


def _swept_settings(config: Config) -> tuple[Any, Any, Any]:
    return np.uint32(config.seed), np.float32(config.optimizer.learning_rate), np.float32(config.optimizer.weight_decay)


def _with_settings(config: Config, seed: Any, learning_rate: Any, weight_decay: Any) -> Config:
    optimizer = config.optimizer.unchecked(learning_rate=learning_rate, weight_decay=weight_decay)
    return config.unchecked(seed=seed, optimizer=optimizer)


def _program(
    step: Step, config: Config, layout: Layout, mesh: Mesh, block: Windows
) -> tuple[jax.stages.Compiled, Sums]:
    """Runs that differ only in seed, rate and weight decay share a program: its step sees those as traced values.

    A step that needs them as Python numbers gets the config as it is, and a program of its own.
    """

    def cached(key: Config, config_for: Callable[..., Config]) -> tuple[jax.stages.Compiled, Sums]:
        if (whole_key := (step, key, layout, mesh, block)) not in _programs:
            _programs[whole_key] = _compile(step, config, config_for, layout, mesh, block)
            for oldest in list(_programs)[:-KEPT_PROGRAMS]:
                del _programs[oldest]
        return _programs[whole_key]

    with contextlib.suppress(TypeError, ValueError):  # How JAX and Optax refuse a traced value.
        return cached(_with_settings(config, None, None, None), functools.partial(_with_settings, config))
    return cached(config, lambda *_: config)


def _compile(
    train_step: Step, config: Config, config_for: Callable[..., Config], layout: Layout, mesh: Mesh, block: Windows
) -> tuple[jax.stages.Compiled, Sums]:
    """`train_chunk` for blocks of this shape, and the sums of no steps."""
    state, swept = abstract_state(config, mesh), _swept_settings(config)
    batch = jax.eval_shape(lambda block: layout.batch(jax.tree.map(lambda x: x[0], block)), block)
    batch = jax.tree.map(lambda array: placed(array, mesh, ROWS), batch)
    # Jitted, so that the two uses below share one trace.
    step = jax.jit(lambda swept, *arguments: train_step(config_for(*swept), *arguments))
    zero_sums = {
        name: np.full(value.shape, -np.inf if isinstance(name, Maximum) else 0, np.float32)
        for name, value in jax.eval_shape(step, swept, state, batch)[1].items()
    }

    def chunk(swept: tuple[Array, ...], *arguments: Any) -> tuple[TrainState, Sums]:
        return train_chunk(functools.partial(step, swept), layout, *arguments)

    jitted = jax.jit(chunk, out_shardings=(shardings(state), NamedSharding(mesh, P())), donate_argnums=1)
    return jitted.lower(swept, state, zero_sums, block, np.int32(0)).compile(batch_options()), zero_sums
