"""`init_from`: the model that a new run starts from."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from lm_core.backend.compiler import batch_jit
from lm_core.config import Config
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import require
from lm_core.inference.trained import Trained
from lm_core.model import ModelConfig, Variables
from lm_core.optimizer import TrainState
from lm_core.placement import abstract_variables, shardings
from lm_core.runs.checkpoints import find_step, restore_state
from lm_core.runs.folder import Run, is_run, read_run
from lm_core.storage.files import as_folder
from lm_core.training.resuming import decayed_rate, differences, hold_warmup, rate_at, warmup_steps
from lm_core.training.state import abstract_state, fresh_variables, new_state

log = logging.getLogger(__name__)

Load = Callable[[str, int | str], Trained]
"""Opens a model by name, at a step, in float32."""


@dataclass
class WarmStart:
    """A parent that gives its weights. All else starts afresh."""

    model: ModelConfig
    tokenizer: Tokenizer
    step: int | None
    variables: Variables
    attention_window: int | None
    context_length: int
    first_step = 0

    def check(self, config: Config, mesh: Mesh) -> None:
        fresh = abstract_variables(config.model, mesh)
        jax.eval_shape(lambda *both: config.model.inherit(self.model, *both), self.variables, fresh)

    def hand_over(self, config: Config, mesh: Mesh) -> TrainState:
        """The child's first state. The parent lets go of its weights, whose memory training needs."""

        def inherit(weights: Variables, seed: Int[Array, ""]) -> TrainState:
            return new_state(config, config.model.inherit(self.model, weights, fresh_variables(config, seed)))

        weights, self.variables = self.variables, {}
        weights = jax.device_put(weights, shardings(abstract_variables(self.model, mesh)))
        return batch_jit(inherit, out_shardings=shardings(abstract_state(config, mesh)))(
            weights, np.uint32(config.seed)
        )


class Branch:
    """A parent that gives its whole state, so that the child goes on from its step."""

    def __init__(self, run: Run, step: int) -> None:
        self.run, self.model, self.tokenizer = run, run.config.model, run.tokenizer
        self.step = self.first_step = step
        self.attention_window = self.model.attention_window
        self.context_length = self.tokenizer.context_length or max(run.config.data.seq_len, self.attention_window or 0)

    def continued(self, config: Config) -> Config:
        """A branch from the peak rate stays there. One from a decayed rate may warm up again."""
        parent = self.run.config
        is_at_peak = self.step >= warmup_steps(parent) and decayed_rate(parent, self.step) is None
        return hold_warmup(parent, config, self.step) if is_at_peak else config

    def check(self, config: Config, mesh: Mesh) -> None:
        parent, changes = self.run.config, differences(self.run.config, config)
        require(
            config.steps > self.step,
            f"The branch starts at step {self.step}, so steps={config.steps} leaves nothing to train. Raise it.",
        )
        lines = [line for name, line in changes.items() if name.startswith(("model.", "optimizer.name"))]
        require(
            _shapes(parent) == _shapes(config),
            "\n".join(["init_state needs the parent's model and optimizer:", *lines, "Leave it out to take weights."]),
        )
        if lines := [line for name, line in changes.items() if not name.startswith("init_")]:
            log.info("The branch differs from its parent:\n%s", "\n".join(lines))
        before, after = decayed_rate(parent, self.step), rate_at(config, self.step + 1)
        if before is not None and after > before:
            log.warning(
                "The branch raises the learning rate from %.3g, where it had decayed to, to %.3g.", before, after
            )

    def hand_over(self, config: Config, mesh: Mesh) -> TrainState:
        return restore_state(self.run.folder, self.step, abstract_state(config, mesh))


def open_parent(config: Config, load: Load) -> WarmStart | Branch | None:
    if not config.init_from:
        return None
    folder = as_folder(config.init_from)
    run = read_run(folder) if is_run(folder) else None
    step = find_step(folder, config.init_step, whole_state=config.init_state) if run else None
    log.info("Starting from %s%s.", config.init_from, f" at step {step:,}" if step else "")
    if run and step and config.init_state:
        return Branch(run, step)
    require(not config.init_state, f"init_state needs a run folder, and {config.init_from} is none.")
    model = load(config.init_from, step or config.init_step)
    window = model.config.attention_window or model.context_length
    return WarmStart(model.config, model.tokenizer, step, model.variables, window, model.longest_context)


def _shapes(config: Config) -> list[tuple[object, tuple[int, ...]]]:
    state = jax.eval_shape(lambda: new_state(config, fresh_variables(config, 0)))
    return [(path, array.shape) for path, array in jax.tree.leaves_with_path(state)]
