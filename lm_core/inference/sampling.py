"""Sampling: from prompts to text, in batches, with each sample's text streamed as it is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from lm_core.backend.programs import clock
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import require
from lm_core.inference.decoding import CHUNK, NO_TOKEN, Job, bucket, decode
from lm_core.inference.drawing import Rule
from lm_core.inference.trained import Trained
from lm_core.mesh import load_rows
from lm_core.model import NO_DOMAIN, Inputs
from lm_core.settings import Settings

MAX_ROWS = 64
MAX_PROMPT_TOKENS = 8192
"""A device holds at most this many samples, and prompt tokens, at once."""
LONGEST_PROMPT = {"cpu": 16_384, "gpu": 16_384}
"""Prefill is one pass, and on a CPU its memory grows with the square of this. A TPU takes 8 times as many."""
MIN_WIDTH = 16
STREAMING_CHUNK = 4

OnText = Callable[[int, str], object]
"""Gets a sample's number and the next piece of its text."""


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    max_tokens: int = 256
    """The most new tokens in a sample."""
    temperature: float = 1.0
    """Divides the logits. 0 takes the likeliest token."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens."""
    top_p: float = 1.0
    """Draw only from the fewest tokens that hold this much probability."""
    seed: int = 0
    """The same seed gives the same samples."""
    until: tuple[str, ...] = ()
    """A sample ends where the first of these strings would begin."""

    def validate(self) -> None:
        self.require_positive("max_tokens", "top_k")
        self.require_nonnegative("temperature")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(all(self.until), "until holds an empty string, which would end every sample at once. Remove it.")
        require(0 <= self.seed < 2**32, f"seed must be from 0 to 2**32 - 1, not {self.seed}.")

    @property
    def rule(self) -> Rule:
        temperature, top_k = min(self.temperature, 1e30), min(self.top_k or 2**30, 2**30)
        return Rule(np.float32(temperature), np.int32(top_k), np.float32(self.top_p))


class Sample(NamedTuple):
    text: str
    """What follows the prompt."""
    token_ids: list[int]
    """The new tokens, with the end token if it was drawn, or up to the one that completes a string of `until`."""


class Generation(NamedTuple):
    samples: list[Sample]
    tokens_per_second: float
    """Counts prefill and decoding, not loading and compiling."""


def generate(model: Trained, prompts: Sequence[str], sampling: Sampling, on_text: OnText | None = None) -> Generation:
    """One sample per prompt."""
    require(prompts, "Ask for at least one sample.")
    tokenizer, devices = model.tokenizer, model.mesh.size
    encoded = {prompt: _encode(tokenizer, prompt) for prompt in set(prompts)}
    # Special tokens leave no text to look for.
    special = {
        token.content: id_ for id_, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special
    }
    stop_ids = tuple(dict.fromkeys([*model.stop_ids, *(special[text] for text in sampling.until if text in special)]))
    writers = [Writer(tokenizer, encoded[prompt], stop_ids, sampling.until) for prompt in prompts]
    most_rows = min(MAX_ROWS, max(1, MAX_PROMPT_TOKENS // bucket(max(map(len, encoded.values())))))
    rows = devices * min(most_rows, bucket(-(-len(prompts) // devices)))
    # Hosts must take the same steps, and only some may be streaming.
    chunk = STREAMING_CHUNK if sampling.until or (on_text and jax.process_count() == 1) else CHUNK

    started = clock()
    for first in range(0, len(prompts), rows):
        batch = writers[first : first + rows]
        inputs = _pad_left([writer.prompt for writer in batch], rows, model.mesh)
        job = Job(sampling.rule, np.uint32(sampling.seed), np.int32(first), np.array(stop_ids, np.int32))
        for tokens in decode(model, inputs, job, sampling.max_tokens, chunk, shares_prefill=_share_a_prompt(batch)):
            for number, (writer, row) in enumerate(zip(batch, tokens, strict=False), first):
                writer.add(row[row != NO_TOKEN].tolist())
                if on_text and (text := writer.new_text(is_last=len(writer.ids) == sampling.max_tokens)):
                    on_text(number, text)
            if all(writer.has_ended for writer in batch):
                break
    speed = sum(len(writer.ids) for writer in writers) / (clock() - started)
    return Generation([writer.sample() for writer in writers], speed)


def _encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    require(prompt == prompt.encode(errors="ignore").decode(), "A prompt holds bytes that are not UTF-8. Convert it.")
    ids, limit = tokenizer.encode_prompt(prompt), LONGEST_PROMPT.get(jax.default_backend(), 131_072)
    require(len(ids) <= limit, f"A prompt has {len(ids):,} tokens, and the limit here is {limit:,}. Shorten it.")
    return ids


def _share_a_prompt(batch: list["Writer"]) -> bool:
    """A short one costs less to compute for every row than to trace a second time."""
    first, *others = (writer.prompt for writer in batch)
    return len(first) > MIN_WIDTH and bool(others) and all(prompt == first for prompt in others)


class Writer:
    """Turns one sample's tokens into text."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], stop_ids: tuple[int, ...], until: tuple[str, ...] = ()
    ) -> None:
        self.tokenizer, self.prompt, self.stop_ids, self.until = tokenizer, prompt, stop_ids, until
        self.ids: list[int] = []
        self.has_ended = False
        self._text, self._shown = "", 0
        self._decoded, self._context = 0, prompt

    def add(self, ids: list[int]) -> None:
        for id_ in ids:
            if not self.has_ended:
                self.ids.append(id_)
                self.has_ended = id_ in self.stop_ids
                if self.until:
                    self._catch_up(is_last=self.has_ended)
                    self.has_ended |= any(text in self._text for text in self.until)

    def sample(self) -> Sample:
        return Sample(self._cut(self._decode(self.ids, self.prompt)), self.ids)

    def new_text(self, is_last: bool) -> str:
        """What the tokens since the last call add, short of what may yet become a string of `until`."""
        is_last = is_last or self.has_ended
        self._catch_up(is_last)
        held = 0 if is_last else max(map(len, self.until), default=1) - 1
        text = self._cut(self._text)[self._shown : max(0, len(self._text) - held)]
        self._shown += len(text)
        return text

    def _catch_up(self, is_last: bool) -> None:
        """A character is held back until all of its bytes are there."""
        ids = self.ids[self._decoded :]
        text = self._decode(ids, self._context)
        if text and (is_last or not text.endswith("\N{REPLACEMENT CHARACTER}")):
            self._text += text
            self._decoded, self._context = len(self.ids), ids

    def _cut(self, text: str) -> str:
        return min([text, *(text.partition(stop)[0] for stop in self.until)], key=len)

    def _decode(self, ids: list[int], context: list[int]) -> str:
        return self.tokenizer.decode([id_ for id_ in ids if id_ not in self.stop_ids], after=context)


def _pad_left(prompts: list[list[int]], rows: int, mesh: Mesh) -> Inputs:
    """Prompts that all end in the last column."""
    tokens, positions, documents = np.zeros((3, rows, bucket(max(map(len, prompts)), MIN_WIDTH)), np.int32)
    for row, prompt in enumerate(prompts):
        place = row, slice(-len(prompt), None)
        tokens[place], positions[place], documents[place] = prompt, np.arange(len(prompt)), 1
    arrays = tokens, positions, documents, np.full(rows, NO_DOMAIN, np.int32)
    return load_rows(lambda mine: Inputs._make(array[mine] for array in arrays), rows, mesh)
