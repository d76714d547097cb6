"""Scoring: every token of a split once, in windows that do not overlap."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from lm_core.compiler import batch_jit
from lm_core.data.batches import Layout, Windows, scoring_windows
from lm_core.data.store import Split
from lm_core.errors import require
from lm_core.loss import token_losses
from lm_core.mesh import fetch, load_rows
from lm_core.model import ModelConfig, Variables
from lm_core.trained import Trained

TOKENS_PER_DEVICE = {"cpu": 4096}
"""The default batch. A CPU gains nothing from more; accelerators get 4 times as many."""

Item = TypeVar("Item")
Result = TypeVar("Result")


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
    rows = rows_per_batch(model, model.seq_len, count, batch_size)

    def score(first: int) -> tuple[np.ndarray, np.ndarray]:
        windows = load_rows(lambda mine: read(first + mine), rows, model.mesh)
        losses, is_target = fetch(_losses(model.config, model.layout, model.variables, windows))
        return losses[: count - first], is_target[: count - first]

    return map_batches(score, range(0, count, rows), model.mesh)


def map_batches(compute: Callable[[Item], Result], batches: Iterable[Item], mesh: Mesh) -> Iterator[Result]:
    """`map`, under `mesh`. A lone CPU takes two batches at once, so that no core waits while another works alone."""

    def run(batch: Item) -> Result:
        with jax.set_mesh(mesh):
            return compute(batch)

    batches = iter(batches)
    is_lone_cpu = mesh.size == 1 and jax.default_backend() == "cpu"
    yield from map(run, itertools.islice(batches, 1 if is_lone_cpu else None))  # The first compiles for the rest.
    with ThreadPoolExecutor(2) as threads:
        running = collections.deque(threads.submit(run, batch) for batch in itertools.islice(batches, 2))
        while running:
            result = running.popleft().result()
            running.extend(threads.submit(run, batch) for batch in itertools.islice(batches, 1))
            yield result


def rows_per_batch(model: Trained, length: int, count: int, batch_size: int | None) -> int:
    """How many of `count` rows of `length` tokens to score at once: a multiple of the devices."""
    require(batch_size is None or batch_size > 0, f"batch_size must be positive, not {batch_size}.")
    devices = model.mesh.size
    default = devices * max(1, TOKENS_PER_DEVICE.get(jax.default_backend(), 16_384) // length)
    return -(-min(count, batch_size or default) // devices) * devices


@functools.partial(batch_jit, static_argnums=(0, 1))
def _losses(
    config: ModelConfig, layout: Layout, variables: Variables, windows: Windows
) -> tuple[Float[Array, "batch predictions"], Array]:
    batch = layout.batch(windows)
    return token_losses(config.apply(variables, batch.inputs), batch.targets), batch.targets >= 0
