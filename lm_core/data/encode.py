"""From passages to token ids, on all cores and in bounded memory."""

import array
import collections
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Integer
from tokenizers import pre_tokenizers

from lm_core.data.files import File
from lm_core.data.readers import Passage
from lm_core.data.store import SplitWriter
from lm_core.data.streams import place
from lm_core.data.tokenizer import Tokenizer, Unspellable, byte_pair_tokenizer, character_tokenizer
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
Encode = Callable[[list[str]], list[list[int]]]


class Piece(NamedTuple):
    split: str
    text: str
    skip: int
    """Leading tokens that are only context: the piece before holds them."""
    is_first: bool
    is_last: bool
    file: File
    line: int


def encode(passages: Iterable[tuple[str, Passage]], tokenizer: Tokenizer, writers: dict[str, SplitWriter]) -> None:
    """Appends each document's ids, then the end token, to the writer of its split."""
    encode_texts = tokenizer.encode if tokenizer.format > 1 else _encode_as_format_1(tokenizer)
    lookup = _lookup_encoder(tokenizer)
    encoder = lookup or functools.partial(_joined, encode_texts)
    pending: collections.deque[Future[dict[str, tuple[Ids, list[int]]]]] = collections.deque()

    def write_oldest() -> None:
        for split, (ids, inner_ends) in pending.popleft().result().items():
            writers[split].append(ids, inner_ends)

    with ThreadPoolExecutor(IN_FLIGHT) as threads:
        for batch in _batches(pieces(_tallied(passages, tokenizer, writers), None if lookup else encode_texts)):
            pending.append(threads.submit(_encode_batch, batch, encoder, tokenizer))
            if len(pending) > IN_FLIGHT:
                write_oldest()
        while pending:
            write_oldest()


def pieces(passages: Iterable[tuple[str, Passage]], encode_texts: Encode | None = None) -> Iterator[Piece]:
    """Documents in pieces of bounded size. With `encode_texts`, the pieces overlap so as to give the whole's ids."""
    held, skip, is_first = "", 0, True
    for split, passage in passages:
        text, start, line = held + passage.text, 0, passage.line - held.count("\n")
        while len(text) - start > PIECE:
            cut, context = _find_cut(text, start + PIECE - PIECE // 8, start + PIECE - CONTEXT, encode_texts)
            yield Piece(split, text[start:cut], skip, is_first, False, passage.file, line)
            following, skip = (cut, 0) if context is None else (cut - CONTEXT, context)
            line += text.count("\n", start, following) if passage.file.format == "text" else 0
            start, is_first = following, False
        held = text[start:]
        if passage.is_last:
            yield Piece(split, held, skip, is_first, True, passage.file, line)
            held, skip, is_first = "", 0, True


def _find_cut(text: str, low: int, high: int, encode_texts: Encode | None) -> tuple[int, int | None]:
    """A place where what follows leaves the tokens before it unchanged, and the number of tokens in its context.

    Context hides the cut from a tokenizer that marks the start of a text, as SentencePiece does with a space.
    """
    for pattern in _CUTS:
        for match in itertools.islice(pattern.finditer(text, low, high), 32):
            cut = match.start()
            if encode_texts is None:
                return cut, None
            with contextlib.suppress(Unspellable):  # Half of a word may be unknown although the whole is not.
                [before], [across] = (encode_texts([text[cut - CONTEXT : stop]]) for stop in (cut, cut + CONTEXT))
                if across[: len(before)] == before:
                    return cut, len(before)
    space = _CUTS[0].search(text, low, high)
    return space.start() if space else high, None


def _tallied(
    passages: Iterable[tuple[str, Passage]], tokenizer: Tokenizer, writers: dict[str, SplitWriter]
) -> Iterator[tuple[str, Passage]]:
    # The end token that is added to running text is not scored. One that the text itself spells is.
    ends = (tokenizer.end,) if tokenizer.format > 1 and not tokenizer.split_special_tokens else ()
    for split, passage in passages:
        text, file, is_last = passage.text, passage.file, passage.is_last
        writer = writers[split]
        writer.bytes += len(text) if text.isascii() else len(text.encode())
        writer.documents += is_last
        if text:
            writer.ends_in_running_text = file.format == "text" and not text.endswith(ends)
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


def _encode_batch(batch: list[Piece], encoder: Encoder, tokenizer: Tokenizer) -> dict[str, tuple[Ids, list[int]]]:
    """For each split, its ids, and the places among them of end tokens that end no document."""
    try:
        ids, counts = encoder([piece.text for piece in batch])
    except Unspellable:
        raise next(_refusals(batch, tokenizer)) from None
    stops = np.cumsum(counts).tolist()
    parts: dict[str, list[Ids]] = collections.defaultdict(list)
    boundary = np.array([np.iinfo(np.uint32).max], np.uint32)  # The end token, once the inner ones are found.
    has_special = tokenizer.format > 1 and bool(np.isin(ids, [tokenizer.start_id, tokenizer.end_id]).any())
    for piece, start, stop in zip(batch, [0, *stops], stops, strict=False):
        start += piece.skip
        if has_special:  # A text that spells its own start or end token does not get a second one.
            start += bool(piece.is_first and start < stop and ids[start] == tokenizer.start_id)
            stop -= bool(piece.is_last and start < stop and ids[stop - 1] == tokenizer.end_id)
        parts[piece.split].append(ids[start:stop])
        if piece.is_last:
            parts[piece.split].append(boundary)
    result = {}
    for split, arrays in parts.items():
        ids = np.concatenate(arrays)
        result[split] = ids, np.flatnonzero(ids == tokenizer.end_id).tolist() if has_special else []
        ids[ids == boundary] = tokenizer.end_id
    return result


def _refusals(batch: list[Piece], tokenizer: Tokenizer) -> Iterator[UserError]:
    for piece in batch:
        if unknown := tokenizer.unknown_characters(piece.text):
            before = piece.text.partition(unknown[0])[0] if piece.file.format == "text" else ""
            line = piece.line + before.count("\n")
            yield UserError(
                f"{place(piece.file, line)}: the vocabulary has no {unknown[:20]}. "
                "Remove them, or train with data.tokenizer=byte."
            )


def _joined(encode_texts: Encode, texts: list[str]) -> tuple[Ids, Ids]:
    ids, lists = array.array("I"), encode_texts(texts)
    for each in lists:
        ids.fromlist(each)
    return np.asarray(ids), np.fromiter(map(len, lists), np.int64)


def _encode_as_format_1(tokenizer: Tokenizer) -> Encode:
    """Corpora of format 1 spell out every special token, and skip characters that BPE has no token for."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.encode_special_tokens = True

    def spell_out(ids: list[int]) -> list[int]:
        """Some vocabularies, such as T5's, also match the end token as an ordinary piece."""
        letters = [id_ for char in tokenizer.end for id_ in backend.encode(char, add_special_tokens=False).ids]
        return [spelt for id_ in ids for spelt in (letters if id_ == tokenizer.end_id else [id_])]

    def encode_texts(texts: list[str]) -> list[list[int]]:
        encodings = zip(texts, backend.encode_batch_fast(texts, add_special_tokens=False), strict=True)
        return [spell_out(each.ids) if tokenizer.end in text else each.ids for text, each in encodings]

    return encode_texts


def _lookup_encoder(tokenizer: Tokenizer) -> Encoder | None:
    """Octavo's character and byte tokenizers are a table, which NumPy applies many times faster than `tokenizers`."""
    if not tokenizer.split_special_tokens:
        return None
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
    table = np.zeros(max(codes) + 2, np.uint32)
    table[codes] = np.arange(1, len(codes) + 1)  # The end token is 0, which no character has.

    def look_up(texts: list[str]) -> tuple[Ids, Ids]:
        encoded = [text.encode(encoding) for text in texts]
        counts = np.fromiter(map(len, encoded), np.int64) // unit.itemsize
        ids = table.take(np.frombuffer(b"".join(encoded), unit), mode="clip")
        if not ids.all():
            raise Unspellable
        return ids, counts

    return look_up


def _characters(tokenizer: Tokenizer) -> str:
    return "".join(sorted(token for token in tokenizer.backend.get_vocab() if len(token) == 1))
