"""`octavo.Experiment`: the pieces of a training loop of your own."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from lm_core.backend.compiler import batch_jit
from lm_core.config import Config
from lm_core.data.batches import Batch, Layout, training_windows
from lm_core.data.prepare import open_corpus
from lm_core.errors import require
from lm_core.inference.scoring import Score, score_split
from lm_core.mesh import load_rows
from lm_core.model import Variables
from lm_core.optimizer import TrainState
from lm_core.statistics import Statistics
from lm_core.training.plan import resolved
from lm_core.training.state import initial_state
from lm_core.training.step import train_step
from octavo.checking import check_before_training
from octavo.model import Model


class Experiment:
    """A config with its corpus and its mesh, as `train` would set them up. It writes no run folder."""

    def __init__(self, config: Config) -> None:
        require(not config.init_from, "In a loop of your own, take a parent's weights from octavo.load(...).variables.")
        self.corpus = open_corpus(config.data)
        self.config = resolved(config, self.corpus, None)
        self.mesh = self.config.mesh.build(self.config.model)
        self.config.model.check_kernels(config.data.seq_len)
        check_before_training(self.config)
        self._layout = self.model({}).layout
        self._step = batch_jit(functools.partial(train_step, self.config), donate_argnums=0)

    def initial_state(self) -> TrainState:
        with jax.set_mesh(self.mesh):
            return initial_state(self.config, self.mesh)

    def batches(self, first_step: int = 0) -> Iterator[Batch]:
        """Those that `train` reads after `first_step`."""
        size = self.config.batch_size
        read = functools.partial(training_windows, self.corpus, self._layout, self.config.seed)
        for first_row in np.arange(first_step, self.config.steps) * size:
            yield _batch(self._layout, load_rows(lambda rows, first=first_row: read(first + rows), size, self.mesh))  # type: ignore[misc]

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Statistics]:
        """`train_step`, compiled for the mesh. It uses up the memory of `state`."""
        with jax.set_mesh(self.mesh):
            return self._step(state, batch)

    def model(self, variables: Variables) -> Model:
        return Model(self.config.model, variables, self.corpus.tokenizer, self.mesh, self.config.data.seq_len, None)

    def evaluate(self, variables: Variables, split: str = "validation") -> Score:
        splits = {domain: source.splits.get(split) for domain, source in enumerate(self.corpus.sources.values())}
        require(any(splits.values()), f"This corpus has no split {split!r}.")
        return Score.total(
            score_split(self.model(variables), part, domain=domain) for domain, part in splits.items() if part
        )


_batch = jax.jit(Layout.batch, static_argnums=0)
