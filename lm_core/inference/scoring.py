"""Scoring: every token of a split once, in windows that do not overlap."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Int

from lm_core.backend.compiler import batch_jit
from lm_core.data.batches import Layout, Windows, scoring_windows
from lm_core.data.store import Split
from lm_core.inference.batching import Batching
from lm_core.inference.trained import Trained
from lm_core.loss import token_losses
from lm_core.mesh import fetch, load_rows
from lm_core.model import ModelConfig, Variables


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: float

    @property
    def loss(self) -> float:
        """Nats a token."""
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # e**710 is past the largest float.

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.bytes

    @classmethod
    def total(cls, scores: Iterable["Score"]) -> "Score":
        return cls(*map(sum, zip(*((score.nats, score.tokens, score.bytes) for score in scores), strict=True)))

    def to_json(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("loss", "perplexity", "bits_per_byte", "tokens")}

    def __repr__(self) -> str:
        return f"Score({', '.join(f'{name}={round(value, 4)}' for name, value in self.to_json().items())})"


def score_split(
    model: Trained,
    split: Split,
    *,
    domain: int = 0,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Score:
    """With `max_tokens`, only evenly spaced windows are scored, the same ones every time."""
    windows = -(-split.tokens // model.seq_len)
    count = min(windows, -(-max_tokens // model.seq_len)) if max_tokens else windows

    def read(rows: Int[np.ndarray, " rows"]) -> Windows:
        starts = (rows * (windows / count) + 0.5).astype(np.int64) * model.seq_len
        return scoring_windows(split, model.layout, starts, domain)

    nats, tokens, done = 0.0, 0, 0
    for losses, is_target in score_windows(model, read, count, batch_size):
        nats += losses.sum(dtype=np.float64)
        tokens += int(is_target.sum())
        on_progress(done := done + len(losses), count)
    return Score(float(nats), tokens, split.bytes * tokens / split.tokens)


def score_windows(
    model: Trained, read: Callable[[np.ndarray], Windows], count: int, batch_size: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each token's loss, and whether it is a target, for `count` windows, a batch at a time.

    `read` gives windows by number. The last batch asks for numbers past `count`, whose results are dropped.
    """
    batching = Batching.of(model.mesh, model.seq_len, count, batch_size)

    def score(first: int) -> tuple[np.ndarray, np.ndarray]:
        windows = load_rows(lambda mine: read(first + mine), batching.rows, model.mesh)
        losses, is_target = fetch(_losses(model.config, model.layout, model.variables, windows))
        return losses[: count - first], is_target[: count - first]

    return batching.map(score, range(0, count, batching.rows))


@functools.partial(batch_jit, static_argnums=(0, 1))
def _losses(
    config: ModelConfig, layout: Layout, variables: Variables, windows: Windows
) -> tuple[Float[Array, "batch predictions"], Array]:
    batch = layout.batch(windows)
    return token_losses(config.apply(variables, batch.inputs), batch.targets), batch.targets >= 0
