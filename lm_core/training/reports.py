"""What is measured of a model in training: its metrics, its validation loss and its samples."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from lm_core.backend import hosts
from lm_core.backend.hardware import mesh_peak_flops
from lm_core.data.spelling import label
from lm_core.inference.sampling import Sampling, generate
from lm_core.inference.scoring import Score, score_batches
from lm_core.inference.trained import Trained
from lm_core.mesh import fetch
from lm_core.model import Variables
from lm_core.optimizer import make_schedule
from lm_core.placement import abstract_variables, shardings
from lm_core.runs.checkpoints import Progress, restore_variables, saved_steps
from lm_core.runs.dashboard import PROJECTOR_TOKENS, write_projector
from lm_core.training.plan import Plan
from lm_core.training.step import TrainState

log = logging.getLogger(__name__)

SMALL_STATE = 2**18
"""A state of fewer numbers is free to copy, and compiling is much of its run."""


class Stop(Exception):
    """Leaves a report half made."""


class Reports:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._config = plan, plan.config
        self._schedule = jax.jit(make_schedule(plan.config.optimizer, plan.config.steps))
        self._warnings: set[str] = set()
        self._rehearsal: Future[None] | None = None
        # Where this is measured, it must be while nothing else runs.
        self._peak_flops = mesh_peak_flops(plan.mesh, plan.config.model.compute_dtype)

    def model(self, variables: Variables) -> Trained:
        config, mesh = self._config, self._plan.model_mesh
        if variables and mesh != self._plan.mesh:
            variables = jax.device_put(variables, shardings(abstract_variables(config.model, mesh)))
        return Trained(config.model, variables, self._plan.corpus.tokenizer, mesh, config.data.seq_len)

    def rehearse(self, state: TrainState, thread: ThreadPoolExecutor) -> None:
        """Runs a little of each report, which compiles it and shows that a batch of it fits in memory.

        A small model on one device does that in `thread`, on a copy, while its first steps run.
        """
        if self._plan.mesh.size > 1 or sum(array.size for array in jax.tree.leaves(state)) > SMALL_STATE:
            self._rehearse(state)
        else:
            copy = jax.device_put(state, shardings(state), may_alias=False)
            self._rehearsal = thread.submit(self._rehearse, copy)

    def _rehearse(self, state: TrainState) -> None:
        def stop() -> None:
            raise Stop

        model = self.model(state.variables)
        for domain in range(len(self._plan.corpus.sources)):
            with contextlib.suppress(Stop):
                self._score(model, domain, stop)
        if self._config.sample_every:
            self.samples(model.variables)
        with jax.set_mesh(self._plan.mesh):
            self._schedule(0)
            all_finite(state)

    def training(self, step: int, means: dict[str, np.ndarray], steps_per_second: float | None) -> dict[str, Any]:
        config = self._config
        for warning in config.model.diagnose(means):
            if warning not in self._warnings:
                self._warnings.add(warning)
                log.warning("Step %d: %s", step, warning)
        metrics = {name: mean.tolist() for name, mean in means.items()}
        metrics |= {"train/learning_rate": float(self._schedule(step - 1)), "tokens": step * config.tokens_per_step}
        if steps_per_second:
            speed = steps_per_second * config.tokens_per_step
            flops = speed * config.model.flops_per_token(config.data.seq_len)
            metrics |= {"tokens_per_second": speed, "mfu": flops / self._peak_flops}
        return metrics

    def validation(self, variables: Variables, after_each_batch: Callable[[], None] = lambda: None) -> dict[str, float]:
        if self._rehearsal:
            self._rehearsal.result()
        model, names = self.model(variables), self._plan.corpus.sources
        scores = {name: self._score(model, domain, after_each_batch) for domain, name in enumerate(names)}
        total = Score.total(scores.values())
        metrics = {"validation/loss": total.loss, "validation/bits_per_byte": total.bits_per_byte}
        if len(scores) > 1:
            metrics |= {f"validation/loss/{name}": score.loss for name, score in scores.items()}
        return metrics

    def samples(self, variables: Variables) -> list[str]:
        count, length = (8, 32) if self._config.data.format == "list" else (2, 128)
        drawn = generate(self.model(variables), [""] * count, Sampling(max_tokens=length, temperature=0.8))
        return [sample.text for sample in drawn.samples]

    def write_embeddings(self, variables: Variables) -> None:
        if "embedding" not in variables["params"]:
            return
        embedding, tokenizer = variables["params"]["embedding"], self._plan.corpus.tokenizer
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
            variables = restore_variables(plan.folder, best, abstract_variables(plan.config.model, plan.model_mesh))
            loss = self.validation(variables)["validation/loss"]
            best, loss = (best, loss) if math.isfinite(loss) else (None, None)
        return dataclasses.replace(progress, best_step=best, best_loss=loss, eval_tokens=plan.config.eval_tokens)

    def _score(self, model: Trained, domain: int, after_each_batch: Callable[[], None]) -> Score:
        sources = list(self._plan.corpus.sources.values())
        split, parts = sources[domain].splits["validation"], []
        for part in score_batches(
            model, split, domain=domain, max_tokens=max(1, self._config.eval_tokens // len(sources))
        ):
            parts.append(part)
            after_each_batch()
        return Score.total(parts)


@jax.jit
def all_finite(tree: PyTree[Array]) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(tree)]).all()
