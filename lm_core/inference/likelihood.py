"""How likely a model finds continuations of given contexts.

Texts of any length are packed into rows as separate documents, so one compiled shape serves with little padding.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from lm_core.data.batches import PADDING, Batch
from lm_core.data.tokenizer import Tokenizer
from lm_core.inference.decoding import bucket
from lm_core.inference.forward import forward_batches
from lm_core.inference.trained import Trained
from lm_core.loss import chunk_tokens, token_losses
from lm_core.mesh import ROWS, on_each_device
from lm_core.model import NO_DOMAIN, Head, Inputs, Output

MIN_WIDTH = 64
LONG = 512
"""Pieces above this length get rows of their own width, so that a few of them do not widen every row's attention."""


class Request(NamedTuple):
    context: list[int]
    """At least one token."""
    continuation: list[int]


class Likelihoods(NamedTuple):
    log_probabilities: Float[np.ndarray, " requests"]
    is_greedy: Bool[np.ndarray, " requests"] | None
    """Whether each token of the continuation is the model's first choice."""


class _Piece(NamedTuple):
    """One window of a request."""

    request: int
    inputs: list[int]
    targets: list[int]
    """What follows each of the last inputs."""


def encode_request(tokenizer: Tokenizer, context: str, continuation: str) -> Request:
    """As lm-evaluation-harness does: the two are encoded together, and spaces between them go to the continuation."""
    if not context.strip():
        start, *ids = tokenizer.encode_document(context + continuation)
        return Request([start], ids)
    before, whole = tokenizer.encode_prompt(context.rstrip()), tokenizer.encode_prompt(context + continuation)
    # A continuation that merges into the context's last token must not come free.
    split = max(1, min(len(before), len(whole) - bool(continuation)))
    return Request(before[:split], whole[split:])


def likelihoods(
    model: Trained,
    requests: Sequence[Request],
    *,
    check_greedy: bool = False,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Likelihoods:
    pieces = [piece for index, request in enumerate(requests) for piece in _cut(model, index, request)]
    pieces.sort(key=lambda piece: -len(piece.inputs))
    nats, misses = np.zeros((2, len(requests)))
    done, total = 0, sum(len(piece.targets) for piece in pieces)
    measure = _Measure(model.tokenizer.vocab_size if check_greedy else None)
    for _, similar in itertools.groupby(pieces, lambda piece: len(piece.inputs) > LONG):
        group = list(similar)
        width = bucket(len(group[0].inputs), MIN_WIDTH)
        batch, owners = _fill(_pack(group, width), width, model.config.lookback)
        read, end = functools.partial(_take_rows, batch), 0
        for losses, choices in forward_batches(model, measure, read, len(owners), length=width, batch_size=batch_size):
            rows = slice(end, end := end + len(losses))
            is_target = batch.targets[rows] >= 0
            model.require_finite(losses[is_target])
            np.add.at(nats, owners[rows][is_target], losses[is_target])
            np.add.at(misses, owners[rows][is_target], (choices != batch.targets[rows])[is_target])
            on_progress(done := done + int(is_target.sum()), total)
    return Likelihoods(-nats, misses == 0 if check_greedy else None)


def _cut(model: Trained, index: int, request: Request) -> Iterator[_Piece]:
    """The context loses its start if the window is too short. A longer continuation goes half a window at a time."""
    lookback = model.config.lookback
    # A model that looks back a fixed distance gives the same result in any window.
    window = max(model.seq_len, MIN_WIDTH) if lookback else model.seq_len
    stride = window if lookback or len(request.continuation) <= window else max(1, window // 2)
    tokens = request.context + request.continuation
    for first in range(len(request.context), len(tokens), stride):
        end = min(first + stride, len(tokens))
        start = first - 1 - lookback if lookback else end - 1 - window
        yield _Piece(index, tokens[max(0, start) : end - 1], tokens[first:end])


def _pack(pieces: list[_Piece], width: int) -> list[list[_Piece]]:
    """Each row takes the longest pieces that are left while they fit, and then the shortest."""
    rows, longest, shortest = [], 0, len(pieces) - 1
    while longest <= shortest:
        row, room = [], width
        while longest <= shortest and len(pieces[shortest].inputs) <= room:
            if len(pieces[longest].inputs) <= room:
                row.append(pieces[longest])
                longest += 1
            else:
                row.append(pieces[shortest])
                shortest -= 1
            room -= len(row[-1].inputs)
        rows.append(row)
    return rows


def _fill(rows: list[list[_Piece]], width: int, lookback: int) -> tuple[Batch, Int[np.ndarray, "batch predictions"]]:
    """The rows as one batch, and the request that each target belongs to."""
    tokens, positions, documents, owners = np.zeros((4, len(rows), lookback + width), np.int32)
    targets = np.full_like(tokens, PADDING)
    for row, pieces in enumerate(rows):
        end = lookback
        for piece in pieces:
            start, end = end, end + len(piece.inputs)
            place = row, slice(start, end)
            tokens[place], positions[place], documents[place] = piece.inputs, np.arange(end - start), start + 1
            owners[place], targets[row, end - len(piece.targets) : end] = piece.request, piece.targets
    inputs = Inputs._make((tokens, positions, documents, np.full(len(rows), NO_DOMAIN, np.int32)))
    return Batch._make((inputs, targets[:, lookback:])), owners[:, lookback:]


def _take_rows(batch: Batch, rows: Int[np.ndarray, " rows"]) -> Batch:
    return jax.tree.map(lambda array: array[rows], batch)


@dataclass(frozen=True)
class _Measure:
    """Each target's loss and, given `vocab_size`, the likeliest token in its place. That costs a second head."""

    vocab_size: int | None

    def __call__(
        self, output: Output, batch: Batch
    ) -> tuple[Float[Array, "batch predictions"], Int[Array, "batch predictions"]]:
        losses = token_losses(output, batch.targets)
        if self.vocab_size is None:
            return losses, batch.targets
        return losses, on_each_device(self.first_choices, P(), ROWS)(output.head, output.features)

    def first_choices(
        self, head: Head, features: Float[Array, "batch predictions dim"]
    ) -> Int[Array, "batch predictions"]:
        size = math.gcd(math.prod(features.shape[:2]), bucket(chunk_tokens(*head.weight.shape) // 2))
        chunks = features.reshape(-1, size, features.shape[-1])
        choices = jax.lax.map(lambda chunk: head(chunk)[:, : self.vocab_size].argmax(axis=1), chunks)
        return choices.reshape(features.shape[:2])
