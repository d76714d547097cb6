"""The training loop: run a chunk of steps, then log, validate and save whatever is due."""

import contextlib
import dataclasses
import math
import time
from typing import Any

import jax
import numpy as np
import optax

from lm_core.backend import hosts
from lm_core.config import Config
from lm_core.errors import Diverged, UserError
from lm_core.runs.checkpoints import Checkpoints, Progress
from lm_core.runs.summaries import Summaries
from lm_core.training.chunks import Chunks
from lm_core.training.reports import Reports, Stop, all_finite
from lm_core.training.step import TrainState

CHUNK_SECONDS = 3.0
LARGE_STATE = 2**25
"""A CPU waits for the save of more numbers than this. To train meanwhile, it would have to copy them all."""


class Observer:
    """Follows a run and may stop it. Override what you need. Every host calls its own."""

    def on_start(self, config: Config, step: int) -> None:
        """Training begins after `step`: 0 for a new run."""

    def on_progress(self, step: int, metrics: dict[str, Any]) -> None:
        """Called after each chunk, with whatever was logged at this step."""

    def should_stop(self) -> bool:
        """Asked after each chunk and each batch of a validation. If any host says yes, all save and stop."""
        return False

    def on_stop(self, step: int) -> None:
        """The run has stopped short of its end. It is saved, and can be resumed after `step`."""


@dataclasses.dataclass
class Loop:
    config: Config
    state: TrainState
    progress: Progress
    chunks: Chunks
    reports: Reports
    checkpoints: Checkpoints
    summaries: Summaries | None
    """On the first host only."""
    observer: Observer

    def __post_init__(self) -> None:
        stored = self.progress.sums
        self.sums = {
            name: np.asarray(stored.get(name, zero), np.float32) for name, zero in self.chunks.zero_sums.items()
        }
        self.saved_at, self.is_overdue = time.monotonic(), False
        self.chunk_length, self.timed_steps, self.timed_seconds = 1, 0, 0.0
        self.failure: Exception | None = None

    @property
    def step(self) -> int:
        return int(self.state.step)

    @property
    def is_finished(self) -> bool:
        return self.progress.reported_step == self.config.steps

    def is_due(self, every: int | None) -> bool:
        return self.step == self.config.steps or (every is not None and self.step % every == 0)

    def run(self) -> None:
        config = self.config
        self.checkpoints.prepare()
        try:
            while not self.is_finished:
                if self.progress.reported_step == self.step:
                    self.train()
                self.report()
                self.confer()
                is_best = self.progress.best_step == self.step
                if is_best or self.is_overdue or self.is_due(config.checkpoint_every) or self.is_due(config.keep_every):
                    self.save()
        except Stop:
            self.save()
        except KeyboardInterrupt:
            # A notebook's interrupt. Other hosts would not know of it, and a chunk may have consumed the state.
            if jax.process_count() == 1 and not any(array.is_deleted() for array in jax.tree.leaves(self.state)):
                self.save()
                self.checkpoints.wait()
            raise
        with hosts.together():
            self.checkpoints.wait()
        if not self.is_finished:
            self.observer.on_stop(self.step)

    def train(self) -> None:
        """Trains for about `CHUNK_SECONDS`, and no further than the next step with something due."""
        config, first = self.config, self.step
        intervals = filter(None, (config.log_every, config.eval_every, config.checkpoint_every, config.keep_every))
        ends = [config.steps, first + self.chunk_length, *(first + every - first % every for every in intervals)]
        ends += [config.profile_step - 1, config.profile_step] if config.profile_step else []
        profiled = self.summaries if first + 1 == config.profile_step else None

        with profiled.profile() if profiled else contextlib.nullcontext():
            started = time.perf_counter()
            self.state, self.sums = self.chunks.run(self.state, self.sums, first, min(e for e in ends if e > first))
            self.require_finite_sums()
            steps, seconds = self.step - first, time.perf_counter() - started
        self.chunk_length = max(1, int(CHUNK_SECONDS * steps / seconds))
        self.timed_steps += steps
        self.timed_seconds += seconds

    def report(self) -> None:
        """Measures all that is due before it changes anything, so that it can be stopped and done again."""
        config, step, variables = self.config, self.step, self.state.variables
        progress, sums = dataclasses.replace(self.progress, reported_step=step), self.sums
        metrics: dict[str, Any] = {}
        if self.is_due(config.log_every):
            means = {
                name: np.asarray(total, np.float64) / (step - progress.logged_step) for name, total in sums.items()
            }
            speed = self.timed_steps / self.timed_seconds if self.timed_steps else None
            metrics |= self.reports.training(step, means, speed)
            progress, sums = dataclasses.replace(progress, logged_step=step), self.chunks.zero_sums
            self.timed_steps, self.timed_seconds = 0, 0.0
        if self.is_due(config.eval_every):
            metrics |= self.reports.validation(variables, after_each_batch=self.confer)
            if not math.isfinite(loss := metrics["validation/loss"]):
                raise Diverged(step)
            if progress.best_loss is None or loss < progress.best_loss:
                progress = dataclasses.replace(progress, best_step=step, best_loss=loss)
            if config.sample_every and (step == config.steps or step % config.sample_every < config.eval_every):
                metrics["samples"] = self.reports.samples(variables)
        if step == config.steps:
            self.reports.write_embeddings(variables)
        try:
            if metrics and self.summaries:
                self.summaries.write(step, metrics)
        except Exception as error:  # Raised by `confer`, where the other hosts hear of it.
            self.failure = error
        self.progress, self.sums = progress, sums
        self.observer.on_progress(step, metrics)

    def confer(self) -> None:
        """Settles with the other hosts all that depends on a clock, a signal or a disk. Raises `Stop` to stop."""
        failure = self.failure or self.checkpoints.failure()
        is_overdue = time.monotonic() - self.saved_at > self.config.checkpoint_seconds
        mine = self.chunk_length, is_overdue, bool(self.observer.should_stop()), failure is not None
        lengths, overdue, stopping, failed = zip(*hosts.gather(mine), strict=True)
        if any(failed):
            raise failure or UserError(f"Host {failed.index(True)} could not write the run. Its log says why.")
        self.chunk_length, self.is_overdue = min(lengths), any(overdue)
        if any(stopping):
            raise Stop

    def save(self) -> None:
        self.require_finite_sums()
        if not all_finite(self.state):
            raise Diverged(self.step)
        progress = dataclasses.replace(self.progress, sums={name: total.tolist() for name, total in self.sums.items()})
        # No checkpoint may count before the curves that lead up to it are safe.
        keep_curves = self.summaries.make_durable if self.summaries else lambda: None
        self.checkpoints.save(
            self.state, progress, is_kept=self.is_due(self.config.keep_every), before_receipt=keep_curves
        )
        if jax.default_backend() == "cpu" and optax.tree.size(self.state) > LARGE_STATE:
            with hosts.together():
                self.checkpoints.wait()
        self.saved_at = time.monotonic()

    def require_finite_sums(self) -> None:
        if not math.isfinite(float(self.sums["train/loss"]) + float(self.sums["train/gradient_norm"])):
            raise Diverged(self.step)
