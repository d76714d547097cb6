"""Scoring: every token of a split once, in windows that do not overlap."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lm_core.data.batches import Batch, Windows, scoring_windows
from lm_core.data.coverage import BITS_PER_LOST_BYTE, lost_in_split
from lm_core.data.store import Split
from lm_core.inference.forward import forward_batches
from lm_core.inference.trained import Trained
from lm_core.loss import token_losses
from lm_core.model import Output


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: float
    unknown_tokens: float = 0
    lost_bytes: float = 0
    """Those that no token spells, such as the letters of an unknown word."""

    @property
    def loss(self) -> float:
        """Nats per token."""
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # e**710 is past the largest float.

    @property
    def bits_per_byte(self) -> float:
        return (self.nats / math.log(2) + BITS_PER_LOST_BYTE * self.lost_bytes) / self.bytes

    @property
    def unknown_share(self) -> float:
        return self.unknown_tokens / self.tokens

    @classmethod
    def total(cls, scores: Iterable["Score"]) -> "Score":
        return cls(*map(sum, zip(*map(dataclasses.astuple, scores), strict=True)))

    def to_json(self) -> dict[str, float]:
        return {
            name: getattr(self, name) for name in ("loss", "perplexity", "bits_per_byte", "tokens", "unknown_share")
        }

    def __repr__(self) -> str:
        return f"Score({', '.join(f'{name}={round(value, 4)}' for name, value in self.to_json().items())})"


def score_split(
    model: Trained,
    split: Split,
    *,
    domain: int = 0,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Score:
    total = Score(0.0, 0, 0)
    for part in score_batches(model, split, domain=domain, batch_size=batch_size):
        model.require_finite(part.nats)
        total = Score.total([total, part])
        on_progress(total.tokens, split.tokens)
    return dataclasses.replace(total, bytes=split.bytes)


def score_batches(
    model: Trained, split: Split, *, domain: int, batch_size: int | None = None, max_tokens: int | None = None
) -> Iterator[Score]:
    """Each batch's score. With `max_tokens`, only evenly spaced windows are scored, the same ones every time."""
    windows, count = count_windows(split, model.seq_len), count_windows(split, model.seq_len, max_tokens)
    lost = lost_in_split(model.tokenizer, split)

    def read(rows: Int[np.ndarray, " rows"]) -> Windows:
        starts = (rows * (windows / count) + 0.5).astype(np.int64) * model.seq_len
        return scoring_windows(split, model.layout, starts, domain)

    for losses, is_target in forward_batches(model, measure_losses, read, count, batch_size=batch_size):
        tokens = int(is_target.sum())
        yield Score(
            float(losses.sum(dtype=np.float64)), tokens, *(n * tokens / split.tokens for n in (split.bytes, *lost))
        )


def count_windows(split: Split, seq_len: int, max_tokens: int | None = None) -> int:
    return -(-min(split.tokens, max_tokens or split.tokens) // seq_len)


def measure_losses(
    output: Output, batch: Batch
) -> tuple[Float[Array, "batch predictions"], Bool[Array, "batch predictions"]]:
    """Each token's loss, and whether it is a target."""
    return token_losses(output, batch.targets), batch.targets >= 0
