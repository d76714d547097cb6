"""A model with its weights: everything that scoring and sampling need."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from jax.sharding import Mesh
from jaxtyping import Array, Float

from lm_core.data.batches import Layout
from lm_core.data.tokenizer import Tokenizer
from lm_core.model import Inputs, Mode, ModelConfig, Variables


class Offloaded(Protocol):
    """Computes a model whose weights are not all on the devices."""

    def forward(self, mode: Mode, cache: Variables, inputs: Inputs) -> tuple[Float[Array, "batch vocab"], Variables]:
        """The logits after each row's last token, and the new cache."""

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
    """Tokens that end a sample; by default the tokenizer's end token."""
    context_length: int | None = None
    """The positions that an imported model was trained for."""
    offloaded: Offloaded | None = None

    @property
    def layout(self) -> Layout:
        return Layout(self.seq_len, self.config.lookback, self.tokenizer.start_id, self.tokenizer.end_id)
