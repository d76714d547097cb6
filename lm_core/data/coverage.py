"""How much of a text its tokens leave out: unknown words, and the white space, accents and case that they drop."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer
from tokenizers import models

from lm_core.data.spelling import spell
from lm_core.data.store import Corpus, Split
from lm_core.data.tokenizer import Tokenizer

BITS_PER_LOST_BYTE = 8
"""What it costs to send such a byte as it is. Without this charge, the less a tokenizer keeps, the better it scores."""
BLOCK, BLOCKS = 1 << 16, 1 << 10
"""A split with more ids than these blocks hold is sampled evenly."""


class Lost(NamedTuple):
    unknown_tokens: float = 0
    bytes: float = 0


def lost_in_split(tokenizer: Tokenizer, split: Split) -> Lost:
    """The ids and the text's size are all that it takes, so it works on any stored corpus."""
    if is_lossless(tokenizer):
        return Lost()
    length = len(split.stream)
    starts = range(0, length, max(BLOCK, length // BLOCKS))
    counts = sum(_count(tokenizer, split.checked(split.stream[start : start + BLOCK])) for start in starts)
    return _lost(tokenizer, counts * length / np.asarray(counts)[0], split.bytes, split.documents)


def lost_in_text(tokenizer: Tokenizer, text: str) -> Lost:
    if is_lossless(tokenizer):
        return Lost()
    counts = _count(tokenizer, np.array(tokenizer.encode([text])[0], np.int64))
    return _lost(tokenizer, counts, len(text.encode()), not text[:1].isspace())


def describe_lost(corpus: Corpus) -> list[str]:
    """Warnings for whoever prepares this corpus or trains on it."""
    tokenizer, lines = corpus.tokenizer, []
    for source_name, source in corpus.sources.items():
        for name, split in source.splits.items():
            if (lost := lost_in_split(tokenizer, split)).bytes:
                label = f"{name}/{source_name}" if len(corpus.sources) > 1 else name
                lines.append(f"{label}: {describe(lost, split.tokens, split.bytes)}")
    return lines


def describe(lost: Lost, tokens: int, size: float) -> str:
    unknown = f"{100 * lost.unknown_tokens / tokens:.3g}% of the tokens are unknown words, and " * bool(lost[0])
    return f"{unknown}the tokenizer drops {100 * lost.bytes / size:.3g}% of the text's bytes."


def is_lossless(tokenizer: Tokenizer) -> bool:
    return tokenizer.normalizing.keeps_text and tokenizer.unknown_id is None and not tokenizer.stripping_ids


def _count(tokenizer: Tokenizer, ids: Integer[np.ndarray, " ids"]) -> Float[np.ndarray, " 4"]:
    """The tokens, the unknown ones, those that swallow white space, and the bytes that they spell."""
    unknown, stripping = np.count_nonzero(ids == tokenizer.unknown_id), np.isin(ids, tokenizer.stripping_ids).sum()
    return np.array([len(ids), unknown, stripping, _sizes(tokenizer)[0][ids].sum()])


def _lost(tokenizer: Tokenizer, counts: np.ndarray, size: int, documents: int) -> Lost:
    _, unknown, stripping, spelt = counts.tolist()
    if tokenizer.normalizing.keeps_text and not unknown and not stripping:
        return Lost()
    spelt -= documents * _sizes(tokenizer)[1]
    return Lost(unknown, min(size, max(unknown, size - spelt)))


@functools.lru_cache(maxsize=4)
def _sizes(tokenizer: Tokenizer) -> tuple[Float[np.ndarray, " vocab"], bool]:
    """The bytes that each token spells, and whether they count a space before a document's first word."""
    backend, sizes = tokenizer.backend, np.zeros(tokenizer.vocab_size)
    # With no decoder, the library puts a space between all tokens, which is right only for whole words.
    can_decode = backend.decoder is not None or isinstance(backend.model, models.WordLevel)
    has_space, folds_case = False, tokenizer.normalizing.folds_case
    for token, id_ in backend.get_vocab().items():
        if can_decode:
            spelt = spell(tokenizer, id_)
            has_space = has_space or (spelt[:1] == b" " and backend.decode([id_])[:1] not in ("", " "))
        else:
            spelt = token.removeprefix("##").removesuffix("</w>").replace("▁", " ").replace("Ġ", " ").encode()
        # A letter whose case is gone has lost one bit.
        letters = sum(map(str.islower, spelt.decode(errors="ignore"))) if folds_case else 0
        sizes[id_] = spelt.startswith(b" ") if id_ == tokenizer.unknown_id else len(spelt) - letters / 8
    sizes[tokenizer.end_id] = 0
    return sizes, has_space
