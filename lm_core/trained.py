"""A model with its weights: everything that scoring and sampling need."""

from dataclasses import KW_ONLY, dataclass

from jax.sharding import Mesh

from lm_core.data.batches import Layout
from lm_core.data.tokenizer import Tokenizer
from lm_core.model import ModelConfig, Variables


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

    @property
    def layout(self) -> Layout:
        return Layout(self.seq_len, self.config.lookback, self.tokenizer.start_id, self.tokenizer.end_id)
