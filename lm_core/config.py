"""Everything that defines a training run."""

from dataclasses import dataclass, field
from typing import Literal

from lm_core.data.config import DataConfig
from lm_core.errors import require
from lm_core.loss import LossTerm
from lm_core.model import ModelConfig
from lm_core.optimizer import OptimizerConfig
from lm_core.placement import MeshConfig
from lm_core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    model: ModelConfig
    data: DataConfig
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    losses: tuple[LossTerm, ...] = ()
    """Extra terms of the training objective."""
    mesh: MeshConfig = field(default_factory=MeshConfig)

    steps: int = 1000
    """Optimizer steps in the whole run."""
    seed: int = 0
    """Decides the initial weights, the order of the data and dropout."""
    batch_size: int = 16
    """Windows per step, over all devices and microbatches."""
    microbatches: int = 1
    """Parts that a batch is computed in, one after another, to save memory."""
    log_every: int = 10
    """Steps between logs. Each logged figure is the mean since the last."""
    eval_every: int = 250
    """Steps between validations. The last step is always validated."""
    eval_tokens: int = 65_536
    """Size of the fixed subset that validation scores."""
    sample_every: int | None = 250
    """About the fewest steps between samples, which are drawn at validations and at the last step. None draws none."""
    profile_step: int | None = None
    """A step to record a profiler trace of."""
    checkpoint_every: int | None = None
    """Steps between checkpoints, besides those at each best validation loss and by the clock."""
    checkpoint_seconds: float = 300.0
    """The most time between checkpoints."""
    keep_every: int | None = None
    """Steps between checkpoints that are kept for good. The best and the two newest always are."""

    init_from: str | None = None
    """A run folder, a Hugging Face folder or a hub id to take the first weights and the tokenizer from."""
    init_step: int | Literal["latest", "best"] = "latest"
    """Which kept step of the `init_from` run."""
    init_state: bool = False
    """Also take that step's number, and with it the place in the data and the schedule, and the optimizer's state."""

    def validate(self) -> None:
        self.require_positive("steps", "batch_size", "microbatches", "log_every", "eval_every", "eval_tokens")
        self.require_positive("checkpoint_every", "checkpoint_seconds", "keep_every", "sample_every", "profile_step")
        require(
            self.init_from or (self.init_step == "latest" and not self.init_state),
            "init_step and init_state need init_from: the run to start from.",
        )
        require(self.steps < 2**31, f"steps must be below 2**31, not {self.steps}.")
        require(0 <= self.seed < 2**32, f"seed must be from 0 to 2**32 - 1, not {self.seed}.")
        require(
            self.batch_size % self.microbatches == 0,
            f"batch_size={self.batch_size} must be a multiple of microbatches={self.microbatches}.",
        )
        require(
            self.model.dtype != "float16",
            "Training in float16 loses small gradients. Set model.dtype to bfloat16 or float32.",
        )

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.data.seq_len

    def is_due(self, step: int, every: int | None) -> bool:
        """Everything is due at the last step."""
        return step == self.steps or (every is not None and step % every == 0)
