"""What is measured of a model in training: its metrics, its validation loss and its samples."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from lm_core.backend import hosts
from lm_core.backend.hardware import mesh_peak_flops
from lm_core.data.spelling import label
from lm_core.errors import Diverged, UserError
from lm_core.inference.probe import is_probed_as_scored, look_ahead, probe
from lm_core.inference.sampling import Sampling, generate
from lm_core.inference.scoring import Score, count_windows, score_batches
from lm_core.inference.trained import NotFinite, Trained
from lm_core.mesh import fetch
from lm_core.model import Variables
from lm_core.optimizer import TrainState
from lm_core.placement import abstract_variables, shardings
from lm_core.runs.checkpoints import Progress, find_step, restore_variables, saved_steps
from lm_core.runs.dashboard import PROJECTOR_TOKENS, write_projector
from lm_core.statistics import Maximum
from lm_core.training.chunks import Sums
from lm_core.training.learning import epochs
from lm_core.training.plan import Plan
from lm_core.training.writer import all_finite

log = logging.getLogger(__name__)

NOTABLE_GAP = 0.001
"""In nats."""
SMALL_STATE = 2**18
"""A state of fewer numbers is free to copy, and compiling is much of its run."""


class Reports:
    def __init__(self, plan: Plan, is_stock: bool) -> None:
        self._plan, self._config, self._is_stock = plan, plan.config, is_stock
        self._schedule = jax.jit(plan.config.optimizer.rate_schedule(plan.config.steps))
        self._warnings: set[str] = set()
        self._warming_up: Future[None] | None = None
        self._splits = [source.splits["validation"] for source in plan.corpus.sources.values()]
        self._tokens_per_source = max(1, plan.config.eval_tokens // len(self._splits))
        self._flops_per_token = plan.config.model.flops_per_token(plan.config.data.seq_len)
        # Where this is measured, it must be while nothing else runs.
        self._peak_flops = mesh_peak_flops(plan.mesh, plan.config.model.compute_dtype)

    def model(self, variables: Variables) -> Trained:
        config, mesh = self._config, self._plan.model_mesh
        if mesh != self._plan.mesh:
            variables = jax.device_put(variables, shardings(abstract_variables(config.model, mesh)))
        return Trained(config.model, variables, self._plan.corpus.tokenizer, mesh, config.data.seq_len)

    def saved_model(self, step: int) -> Trained:
        like = abstract_variables(self._config.model, self._plan.model_mesh)
        return self.model(restore_variables(self._plan.folder, step, like))

    def warm_up(self, state: TrainState, thread: ThreadPoolExecutor) -> None:
        """Runs a little of each report, which compiles it and shows that a batch of it fits in memory.

        A small model on one device does that in `thread`, on a copy, while its first steps run.
        """
        if self._plan.mesh.size > 1 or sum(array.size for array in jax.tree.leaves(state)) > SMALL_STATE:
            self._warm_up(state)
        else:
            copy = jax.device_put(state, shardings(state), may_alias=False)
            self._warming_up = thread.submit(self._warm_up, copy)

    def _warm_up(self, state: TrainState) -> None:
        model = self.model(state.variables)
        for domain in range(len(self._splits)):
            next(self._score_batches(model, domain))
        if not (self._is_stock and is_probed_as_scored(model)):
            self.probe(model.variables)
        self._require_causal(model, 0)
        if self._config.sample_every:
            self.samples(model.variables)
        with jax.set_mesh(self._plan.mesh):
            self._schedule(0)
            all_finite(state)

    def training(self, step: int, sums: Sums, steps: int, steps_per_second: float | None) -> dict[str, Any]:
        """The metrics of the last `steps` steps."""
        config = self._config
        means = {
            name: np.asarray(total, np.float64) / (1 if isinstance(name, Maximum) else steps)
            for name, total in sums.items()
        }
        stored, is_resumed = self._plan.progress.sums, step - steps < self._plan.resumed_at
        means = {str(name): mean for name, mean in means.items() if name in stored or not is_resumed}
        for warning in config.model.diagnose(means):
            if warning not in self._warnings:
                self._warnings.add(warning)
                log.warning("Step %d: %s", step, warning)
        metrics = {name: mean.tolist() for name, mean in means.items()}
        if config.optimizer.follows_schedule:
            metrics["train/learning_rate"] = float(self._schedule(step - 1))
        metrics["tokens"] = step * config.tokens_per_step
        counts = epochs(config, self._plan.corpus, step)
        metrics["train/epochs"] = max(counts.values())
        if len(counts) > 1:
            metrics |= {f"train/epochs/{name}": count for name, count in counts.items()}
        if steps_per_second:
            speed = steps_per_second * config.tokens_per_step
            metrics |= {"tokens_per_second": speed, "mfu": speed * self._flops_per_token / self._peak_flops}
        return metrics

    def validation(self, step: int, variables: Variables, should_stop: Callable[[], bool]) -> dict[str, Any]:
        """Nothing if `should_stop`, which is asked after each batch."""
        if self._warming_up:
            self._warming_up.result()
        model, parts = self.model(variables), {name: list[Score]() for name in self._plan.corpus.sources}
        self._require_causal(model, step)
        for domain, name in enumerate(parts):
            for part in self._score_batches(model, domain):
                parts[name].append(part)
                if should_stop():
                    return {}
        scores = {name: Score.total(batches) for name, batches in parts.items()}
        total = Score.total(scores.values())
        if not math.isfinite(total.loss):
            raise Diverged(step)
        metrics = {"validation/loss": total.loss, "validation/bits_per_byte": total.bits_per_byte}
        if total.lost_bytes:
            metrics["validation/unknown_share"] = total.unknown_share
        if len(scores) > 1:
            metrics |= {f"validation/loss/{name}": score.loss for name, score in scores.items()}
        return metrics

    def probe(self, variables: Variables) -> list[float]:
        windows = count_windows(self._splits[0], self._config.data.seq_len, self._tokens_per_source)
        # Stock models treat rows apart, so validation's program serves. Others get the batch that a check will use.
        return probe(self.model(variables), shaped_for=windows if self._is_stock else None)

    def samples(self, variables: Variables) -> list[str]:
        count, length = (8, 32) if self._config.data.format == "list" else (2, 128)
        try:
            drawn = generate(self.model(variables), [""] * count, Sampling(max_tokens=length, temperature=0.8))
        except NotFinite:  # Whether the run has diverged is for its losses and weights to say.
            return ["(The model's outputs are NaN or infinite.)"]
        return [sample.text for sample in drawn.samples]

    def write_embeddings(self, variables: Variables) -> None:
        embedding, tokenizer = self._config.model.embedding_table(variables), self._plan.corpus.tokenizer
        if embedding is None:
            return
        embedding = fetch(embedding[:PROJECTOR_TOKENS] if len(embedding) > PROJECTOR_TOKENS else embedding)
        with hosts.together():
            if hosts.is_first():
                labels = [label(tokenizer, token) for token in range(min(tokenizer.vocab_size, len(embedding)))]
                write_projector(self._plan.folder, embedding, labels)

    def rescore_best(self, progress: Progress) -> Progress:
        """Losses compare only on the same subset, so after a change of `eval_tokens` the best step is scored again."""
        plan, best, loss = self._plan, progress.best_step, progress.best_loss
        if best is None or not hosts.gather(best in saved_steps(plan.folder))[0]:
            best, loss = None, None
        elif progress.eval_tokens != plan.config.eval_tokens:
            try:
                variables = self.saved_model(find_step(plan.folder, best)).variables
                loss = self.validation(best, variables, lambda: False)["validation/loss"]
            except (Diverged, UserError) as error:
                log.warning("Step %d no longer counts as the best. %s", best, error)
                best, loss = None, None
        return dataclasses.replace(progress, best_step=best, best_loss=loss, eval_tokens=plan.config.eval_tokens)

    def say_if_best_is_earlier(self, progress: Progress, last_loss: float) -> None:
        """Everything opens the last step by default."""
        if progress.best_loss is not None and (gap := last_loss - progress.best_loss) > NOTABLE_GAP:
            log.warning(
                "Step %d is better than the last step by %.3f: its validation loss is %.3f, against %.3f after %.1f "
                "epochs. Pass --step=best to use it.",
                *(progress.best_step, gap, progress.best_loss, last_loss),
                max(epochs(self._config, self._plan.corpus, self._config.steps).values()),
            )

    def _require_causal(self, model: Trained, step: int) -> None:
        """A leak may need long rows or trained weights, which the check before training does not have."""
        if not self._is_stock and (problem := look_ahead(model, step)):
            raise UserError(f"The model looks ahead at step {step:,}: {problem}. Its validation loss would be false.")

    def _score_batches(self, model: Trained, domain: int) -> Iterator[Score]:
        return score_batches(model, self._splits[domain], domain=domain, max_tokens=self._tokens_per_source)
