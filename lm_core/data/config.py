"""Which text to train on, and how it becomes tokens."""

from dataclasses import dataclass
from typing import Literal

from lm_core.errors import require
from lm_core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    path: str
    """A text file, a URL that ends in `#sha256=HASH`, `builtin:python` or `builtin:names`."""
    format: Literal["text", "list"] = "text"
    """Running text, or a list of one item a line."""
    encoding: str = "utf-8"
    """Character encoding of the files."""
    tokenizer: Literal["char", "byte", "bpe"] = "bpe"
    """BPE is trained on the training split."""
    vocab_size: int = 1024
    """Tokens that BPE learns."""
    seq_len: int = 128
    """Predictions in a window."""
    validation_fraction: float = 0.05
    """Share of the corpus held out for validation."""
    test_fraction: float = 0.05
    """Share of the corpus held out for testing."""
    split: Literal["hash", "makemore"] = "hash"
    """How documents are split. "hash" keeps equal ones together. "makemore" is that article's shuffle, which does
    not. Running text is always split by position."""

    def validate(self) -> None:
        self.require_positive("vocab_size", "seq_len", "validation_fraction")
        self.require_nonnegative("test_fraction")
        require(
            self.validation_fraction + self.test_fraction < 1,
            "data.validation_fraction and data.test_fraction must leave something to train on.",
        )
