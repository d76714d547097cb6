"""The training loop: run a chunk of steps, then log, validate and save whatever is due."""

import contextlib
import logging
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Array, Bool, PyTree

from lm_core.config import Config
from lm_core.data.prepare import open_corpus
from lm_core.data.store import Corpus
from lm_core.errors import Diverged, require
from lm_core.runs.checkpoints import Checkpoints, Progress
from lm_core.runs.folder import start_run
from lm_core.runs.summaries import Summaries
from lm_core.scoring import Score, score_split
from lm_core.trained import Trained
from lm_core.training.chunks import Chunks
from lm_core.training.optimizer import make_schedule
from lm_core.training.step import TrainState, abstract_state, initial_state

log = logging.getLogger(__name__)

CHUNK_SECONDS = 3.0


class Observer:
    """Follows a run and may stop it. Override what you need."""

    def on_start(self, config: Config, step: int) -> None:
        """Training begins after `step`: 0 for a new run."""

    def on_progress(self, step: int, metrics: dict[str, Any]) -> None:
        """Called after each chunk, with whatever was logged at this step."""

    def should_stop(self) -> bool:
        """Asked after each chunk. A stopped run is saved, and can be resumed."""
        return False


def train(config: Config, folder: epath.Path, observer: Observer) -> Trained:
    """Starts the run in `folder`, or resumes it."""
    corpus = open_corpus(config.data)
    config = start_run(folder, config, corpus)
    config.model.check_kernels(config.data.seq_len)
    mesh = config.mesh.build(config.model)
    rows = mesh.size * config.microbatches
    require(
        config.batch_size % rows == 0,
        f"batch_size={config.batch_size} must be a multiple of {rows}: devices times microbatches.",
    )
    with jax.set_mesh(mesh), contextlib.closing(Checkpoints(folder, config.keep_every)) as checkpoints:
        restored = checkpoints.restore_newest(abstract_state(config, mesh))
        state, progress = restored or (initial_state(config, mesh), Progress())
        with contextlib.closing(Summaries(folder, int(state.step))) as summaries:
            loop = _Loop(config, corpus, mesh, state, progress, checkpoints, summaries)
            loop.run(observer)
            return loop.model


class _Loop:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        mesh: Mesh,
        state: TrainState,
        progress: Progress,
        checkpoints: Checkpoints,
        summaries: Summaries,
    ) -> None:
        self.config, self.corpus, self.mesh, self.state, self.progress = config, corpus, mesh, state, progress
        self.checkpoints, self.summaries = checkpoints, summaries
        self.step = int(state.step)
        self.schedule = jax.jit(make_schedule(config.optimizer, config.steps))
        self.warnings: set[str] = set()
        self.saved_at = time.monotonic()
        self.timed_steps, self.timed_seconds = 0, 0.0

    @property
    def model(self) -> Trained:
        config = self.config
        return Trained(config.model, self.state.variables, self.corpus.tokenizer, self.mesh, config.data.seq_len)

    def run(self, observer: Observer) -> None:
        config = self.config
        observer.on_start(config, self.step)
        if self.step >= config.steps:
            return
        chunks = Chunks(config, self.corpus, self.model.layout, self.mesh)
        length, stopping = 1, False
        while self.step < config.steps and not stopping:
            seconds_a_step = self.train(chunks, length)
            length = max(1, int(CHUNK_SECONDS / seconds_a_step))
            metrics = self.training_metrics() if self.is_due(config.log_every) else {}
            metrics |= self.validate() if self.is_due(config.eval_every) else {}
            if metrics:
                self.summaries.write(self.step, metrics)
            observer.on_progress(self.step, metrics)
            stopping = observer.should_stop()
            self.save_if_due(metrics.get("validation/loss", math.inf), stopping)

    def is_due(self, every: int | None) -> bool:
        return self.step == self.config.steps or (every is not None and self.step % every == 0)

    def train(self, chunks: Chunks, length: int) -> float:
        """Trains for at most `length` steps, up to the next one with something due. Returns the seconds a step."""
        config, progress = self.config, self.progress
        intervals = filter(None, (config.log_every, config.eval_every, config.checkpoint_every, config.keep_every))
        last_step = min(
            config.steps, self.step + length, *(self.step + every - self.step % every for every in intervals)
        )
        sums = {name: np.asarray(progress.sums.get(name, zero), np.float32) for name, zero in chunks.zero_sums.items()}

        started = time.perf_counter()
        self.state, sums = chunks.run(self.state, sums, self.step, last_step)
        seconds, steps = time.perf_counter() - started, int(self.state.step) - self.step

        self.step += steps
        if not np.isfinite(sums["train/loss"] + sums["train/gradient_norm"]):
            raise Diverged(self.step)
        progress.sums = {name: value.tolist() for name, value in sums.items()}
        progress.summed_steps += steps
        self.timed_steps += steps
        self.timed_seconds += seconds
        return seconds / steps

    def training_metrics(self) -> dict[str, Any]:
        config, progress = self.config, self.progress
        means = {name: np.asarray(total) / progress.summed_steps for name, total in progress.sums.items()}
        for warning in config.model.diagnose(means):
            if warning not in self.warnings:
                self.warnings.add(warning)
                log.warning("Step %d: %s", self.step, warning)
        metrics = {name: mean.tolist() for name, mean in means.items()} | {
            "train/learning_rate": float(self.schedule(self.step - 1)),
            "tokens": self.step * config.tokens_per_step,
            "tokens_per_second": self.timed_steps * config.tokens_per_step / self.timed_seconds,
        }
        progress.sums, progress.summed_steps, self.timed_steps, self.timed_seconds = {}, 0, 0, 0.0
        return metrics

    def validate(self) -> dict[str, float]:
        sources = self.corpus.sources
        budget = max(1, self.config.eval_tokens // len(sources))
        scores = {
            name: score_split(self.model, source.splits["validation"], domain=domain, max_tokens=budget)
            for domain, (name, source) in enumerate(sources.items())
        }
        metrics = {"validation/loss": Score.total(scores.values()).loss}
        if not math.isfinite(metrics["validation/loss"]):
            raise Diverged(self.step)
        if len(scores) > 1:
            metrics |= {f"validation/loss/{name}": score.loss for name, score in scores.items()}
        return metrics

    def save_if_due(self, validation_loss: float, stopping: bool) -> None:
        config, progress = self.config, self.progress
        is_best = validation_loss < (math.inf if progress.best_loss is None else progress.best_loss)
        is_overdue = time.monotonic() - self.saved_at > config.checkpoint_seconds
        if stopping or is_best or is_overdue or self.is_due(config.checkpoint_every) or self.is_due(config.keep_every):
            if not _all_finite(self.state):
                raise Diverged(self.step)
            if is_best:
                progress.best_loss, progress.best_step = validation_loss, self.step
            self.checkpoints.save(self.state, progress)
            self.saved_at = time.monotonic()


@jax.jit
def _all_finite(tree: PyTree[Array]) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(tree)]).all()
