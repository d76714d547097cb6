"""From passages to token ids, on all cores and in bounded memory."""

import array
import collections
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer
from tokenizers import pre_tokenizers

from lm_core.data.readers import Passage, place
from lm_core.data.store import SplitWriter
from lm_core.data.tokenizer import Tokenizer, byte_pair_tokenizer, character_tokenizer
from lm_core.errors import UserError

PIECE = 1 << 15
"""The most characters encoded as one string. `tokenizers` spreads strings over cores, but never one string."""
CONTEXT = 128
"""Characters on each side of a cut that are checked, and that the next piece sees."""
BATCH = 1 << 17
"""Characters in a batch, for each core."""
IN_FLIGHT = 2
"""While one batch is in Python, which runs on one core, another keeps the rest busy."""

_CUTS = (re.compile(r"(?<=\S)\s"), re.compile(r"\b"), re.compile(""))

Ids = Integer[np.ndarray, " ids"]
Encoder = Callable[[list[str]], tuple[Ids, Integer[np.ndarray, " texts"]]]
"""Gives the ids of all texts in one array, and how many each has."""


class Piece(NamedTuple):
    split: str
    text: str
    skip: int
    """Leading tokens that are only context: the piece before holds them."""
    is_last: bool


def encode(passages: Iterable[tuple[str, Passage]], tokenizer: Tokenizer, writers: dict[str, SplitWriter]) -> None:
    """Appends each document's ids, then the end token, to the writer of its split."""
    lookup = _lookup_encoder(tokenizer)
    encoder = lookup or _library_encoder(tokenizer)
    pending: collections.deque[Future[dict[str, Ids]]] = collections.deque()

    def write_oldest() -> None:
        for split, ids in pending.popleft().result().items():
            writers[split].append(ids)

    with ThreadPoolExecutor(IN_FLIGHT) as threads:
        for batch in _batches(pieces(_tallied(passages, tokenizer, writers), None if lookup else tokenizer)):
            pending.append(threads.submit(_encode_batch, batch, encoder, tokenizer.end_id))
            if len(pending) > IN_FLIGHT:
                write_oldest()
        while pending:
            write_oldest()


def pieces(passages: Iterable[tuple[str, Passage]], tokenizer: Tokenizer | None = None) -> Iterator[Piece]:
    """Documents in pieces of bounded size. With a tokenizer, the pieces overlap so as to give the whole's ids."""
    held, skip = "", 0
    for split, passage in passages:
        text, start = held + passage.text, 0
        while len(text) - start > PIECE:
            cut, context = _find_cut(text, start + PIECE - PIECE // 8, start + PIECE - CONTEXT, tokenizer)
            yield Piece(split, text[start:cut], skip, False)
            start, skip = (cut, 0) if context is None else (cut - CONTEXT, context)
        held = text[start:]
        if passage.is_last:
            yield Piece(split, held, skip, True)
            held, skip = "", 0


def _find_cut(text: str, low: int, high: int, tokenizer: Tokenizer | None) -> tuple[int, int | None]:
    """A place where what follows leaves the tokens before it unchanged, and the number of tokens in its context.

    Context hides the cut from a tokenizer that marks the start of a text, as SentencePiece does with a space.
    """
    for pattern in _CUTS:
        for match in itertools.islice(pattern.finditer(text, low, high), 32):
            cut = match.start()
            if tokenizer is None:
                return cut, None
            before, across = (
                tokenizer.backend.encode(text[cut - CONTEXT : stop], add_special_tokens=False).ids
                for stop in (cut, cut + CONTEXT)
            )
            if across[: len(before)] == before:
                return cut, len(before)
    return high, None


def _tallied(
    passages: Iterable[tuple[str, Passage]], tokenizer: Tokenizer, writers: dict[str, SplitWriter]
) -> Iterator[tuple[str, Passage]]:
    """Counts what passes, and refuses the characters that a character tokenizer would drop."""
    # The quickest test is a pattern, but only below U+10000.
    known = re.escape("".join(char for char in _characters(tokenizer) if char <= "\uffff"))
    suspect = re.compile(f"[^{known}]" if known else "(?s).") if tokenizer.is_by_character else None
    for split, passage in passages:
        text, file, line, is_last = passage
        if suspect and (unknown := tokenizer.unknown_characters("".join(suspect.findall(text)))):
            line += text.count("\n", 0, text.index(unknown[0])) if file.format == "text" else 0
            raise UserError(
                f"{place(file, line)}: the vocabulary has no {unknown[:20]}. "
                "Remove them, or train with data.tokenizer=byte."
            )
        writer = writers[split]
        writer.bytes += len(text) if text.isascii() else len(text.encode())
        writer.documents += is_last
        writer.ends_in_running_text = file.format == "text"
        yield split, passage


def _batches(stream: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size, limit = 0, BATCH * min(max(os.cpu_count() or 1, 4), 32)
    for piece in stream:
        batch.append(piece)
        size += len(piece.text) + 64  # A short text costs more memory than its characters.
        if size >= limit:
            yield batch
            batch, size = [], 0
    yield batch


def _encode_batch(batch: list[Piece], encoder: Encoder, end_id: int) -> dict[str, Ids]:
    ids, counts = encoder([piece.text for piece in batch])
    stops = np.cumsum(counts).tolist()
    parts: dict[str, list[Ids]] = collections.defaultdict(list)
    end = np.array([end_id], ids.dtype)
    for piece, start, stop in zip(batch, [0, *stops], stops, strict=False):
        parts[piece.split].append(ids[start + piece.skip : stop])
        if piece.is_last:
            parts[piece.split].append(end)
    return {split: np.concatenate(arrays) for split, arrays in parts.items()}


def _library_encoder(tokenizer: Tokenizer) -> Encoder:
    def encode_texts(texts: list[str]) -> tuple[Ids, Ids]:
        ids, lists = array.array("I"), tokenizer.encode(texts)
        for each in lists:
            ids.fromlist(each)
        return np.asarray(ids), np.fromiter(map(len, lists), np.int64)

    return encode_texts


def _lookup_encoder(tokenizer: Tokenizer) -> Encoder | None:
    """Octavo's character and byte tokenizers are a table, which NumPy applies many times faster than `tokenizers`."""
    unit: np.dtype
    definition = tokenizer.backend.to_str()
    if definition == character_tokenizer(characters := _characters(tokenizer)).backend.to_str():
        codes, encoding, unit = list(map(ord, characters)), "utf-32-le", np.dtype("<u4")
    elif definition == byte_pair_tokenizer([], 257).backend.to_str():
        # Bytes that print stand for themselves. The others, in order, are given the characters from 256 on.
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        codes, encoding, unit = sorted(range(256), key=lambda byte: chr(byte) not in alphabet), "utf-8", np.dtype("u1")
    else:
        return None
    table = np.zeros(max(codes) + 1, np.uint32)
    table[codes] = np.arange(1, len(codes) + 1)  # The end token is 0.

    def look_up(texts: list[str]) -> tuple[Ids, Ids]:
        encoded = [text.encode(encoding) for text in texts]
        counts = np.fromiter(map(len, encoded), np.int64) // unit.itemsize
        return table.take(np.frombuffer(b"".join(encoded), unit)), counts

    return look_up


def _characters(tokenizer: Tokenizer) -> str:
    return "".join(sorted(token for token in tokenizer.backend.get_vocab() if len(token) == 1))
