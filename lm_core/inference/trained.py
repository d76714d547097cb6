"""A model with its weights: everything that scoring and sampling need."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike

from lm_core.data.batches import Layout
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError
from lm_core.model import ModelConfig, Variables


class NotFinite(UserError):
    """A model gave NaN or infinity, so nothing that it computed can be reported."""


class Offloaded(Protocol):
    """Computes a model whose weights are not all on the devices."""

    def run(
        self, function: Callable[..., Any], static: tuple[Hashable, ...], consumed: Any, variables: Variables, rows: Any
    ) -> Any:
        """`function(*static, consumed, variables, rows)`, which runs the model. It may use up `consumed`."""

    def report(self) -> dict[str, Any]:
        """Its `hit_rate` and counts since loading, and `peak_memory_bytes`: the device's, or on a CPU the process's."""


@dataclass(frozen=True, repr=False)
class Trained:
    config: ModelConfig
    variables: Variables
    tokenizer: Tokenizer
    mesh: Mesh
    seq_len: int
    """Predictions in a scoring window."""
    _: KW_ONLY
    stop_ids: tuple[int, ...] = ()
    """Tokens that end a sample; by default those that came with the tokenizer."""
    context_length: int | None = None
    """The positions that it was trained for, if it was imported or had a parent; by default as the tokenizer says."""
    offloaded: Offloaded | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", self.tokenizer.upgraded())
        object.__setattr__(self, "stop_ids", self.stop_ids or self.tokenizer.stop_ids)
        object.__setattr__(self, "context_length", self.context_length or self.tokenizer.context_length)

    @property
    def longest_context(self) -> int:
        """What an export declares, and a child keeps."""
        return self.context_length or max(self.seq_len, self.config.attention_window or 0)

    def require_finite(self, values: ArrayLike) -> None:
        """Call it on whatever is reported of this model's outputs."""
        if not np.isfinite(values).all():
            raise self.not_finite()

    def not_finite(self) -> NotFinite:
        damaged = "its weights are damaged: copy or download them again, or choose another --step."
        if (dtype := self.config.compute_dtype.name) == "float32":
            return NotFinite(f"The model's outputs are NaN or infinite in float32, so {damaged}")
        return NotFinite(
            f"The model's outputs are NaN or infinite in {dtype}. Pass --dtype=float32. If that fails too, {damaged}"
        )

    @property
    def layout(self) -> Layout:
        return Layout(self.seq_len, self.config.lookback, self.tokenizer.start_id, self.tokenizer.end_id)
