"""Finding held-out text that also occurs in training, anywhere in a document, in bounded memory.

Both sides are reduced to their skeleton, the text without white space, punctuation and case. About one in eight of its
n-grams is hashed, chosen by content alone (closed syncmers; Edgar, 2021), so that both sides choose the same ones.
Lines that are too short for that are hashed whole. The hashes are spread over files by their value, and one file at a
time is joined.
"""

import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt64

from lm_core.data.readers import Passage

GRAM = 50
"""Characters of the skeleton in the shortest shared passage that counts: about 11 words of English."""
WINDOW = 16
REACH = WINDOW - 2
"""No more n-grams than this in a row go unchosen, so every shared passage of `GRAM + REACH` characters is found."""
OFTEN = 10
"""Text that occurs this often in training, and as often in held-out text, is a template."""
LONGEST_TEMPLATE = 4000
"""Characters. A longer shared passage is a copy, however often it recurs. In running text, a quarter of this is."""
SCRAP = 20
"""Characters. Less is not worth keeping at the edge of a cut document, nor worth cutting as copied lines."""
BLOCK = 1 << 17
"""Characters hashed at once, few enough to stay in a core's cache."""
HELD = 1 << 21
"""Hashes in memory before they go to their files."""
PARTITION = 1 << 26
"""Bytes of input for each file of hashes."""
MOST_FILES = 1024

# Without the first byte of a UTF-8 sequence, a Greek or Cyrillic letter counts as one, and a Chinese character as two.
_IGNORED = b" \t\r\n\f\v.,;:!?'\"`-" + bytes(range(0xC0, 0x100))
_IGNORED_IN_LINES = _IGNORED.replace(b"\n", b"")
_LOWER_CASE = bytes(range(256)).lower()
_COUNTS = np.array([byte not in _IGNORED for byte in range(256)])
_TORN_WORD = re.compile(rb"^\S{1,20}(?!\S)")
_ODD = np.uint64(0x9E3779B97F4A7C15)
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_SHARED, _TEMPLATE = 1, 2

Passages = Iterable[tuple[str, Passage]]
"""One pass over a source: each passage with its split."""


class Leaks:
    """Searches all sources at once, in one pass over each."""

    def __init__(self, sources: dict[str, Passages], size: int, scratch: Path) -> None:
        """`size` is roughly the bytes of text, and `scratch` an empty folder that lasts as long as this object."""
        parts = min(1 + size // PARTITION, MOST_FILES)
        training, held_out = _Index(scratch, parts, is_held_out=False), _Index(scratch, parts, is_held_out=True)
        self.starts, records = {}, 0
        for name, passages in sources.items():
            self.starts[name] = held_out.length
            for split, passage in passages:
                (training if split == "train" else held_out).add(passage)
                records += split != "train" and passage.is_last and passage.file.format != "text"
        training.hash_pending(is_final=True)
        held_out.hash_pending(is_final=True)
        with (scratch / "shared").open("wb") as file:  # Written out, since a full disk kills a write to a memory map.
            file.writelines(bytes(2 * BLOCK) for _ in range(0, held_out.length + 1, BLOCK))
        self.marks = np.memmap(scratch / "shared", np.uint8, "r+").view(np.ndarray).reshape(-1, 2)
        """For each place in the held-out skeleton, whether the n-gram and the line that start there also train."""
        often = min(OFTEN, max(3, records // 2)) if records else OFTEN
        for part in range(parts):
            for rows in held_out.read(part):
                trained = training.count(part, rows[:, 0])
                hashes, places = rows[trained > 0].T
                is_template = np.minimum(trained[trained > 0], held_out.count(part, hashes)) >= often
                self.marks.reshape(-1)[places] = np.where(is_template, _TEMPLATE, _SHARED)

    def sift(self, source: str, passages: Passages, tally: dict[str, list[int]], *, cut: bool) -> Passages:
        """Another pass, less what leaked if `cut`. `tally` gets each held-out split's leaked bytes, all of its bytes,
        and the characters of its templates and of its skeleton."""
        place = document = self.starts[source]
        has_text = False
        for split, passage in passages:
            if split == "train":
                yield split, passage
                continue
            rest = data = passage.text.encode()
            end, templates = place + len(data.translate(None, _IGNORED)), 0
            low, high = max(document, place - LONGEST_TEMPLATE), end if passage.is_last else end + LONGEST_TEMPLATE
            if self.marks[low:high].any():
                longest = LONGEST_TEMPLATE // (4 if passage.file.format == "text" else 1)
                is_leak, is_template = _passages(self.marks[low:high, 0], longest)[:, place - low : end - low]
                is_leak = _with_lines(is_leak, self.marks[place:end, 1], data)
                rest, templates = _without(data, is_leak), int(np.count_nonzero(is_template & ~is_leak))
            counts = (len(data) - len(rest), len(data), templates, end - place)
            tally[split] = list(map(operator.add, tally.get(split, (0, 0, 0, 0)), counts))
            if cut and len(rest) < len(data):
                passage = passage._replace(text=rest.decode())
            if has_text := has_text or bool(passage.text):
                yield split, passage
            place = end + passage.is_last
            if passage.is_last:
                document, has_text = place, False


class _Index:
    """The hashes of one side's chosen n-grams and short lines, on disk. Held-out ones have their places in `marks`."""

    def __init__(self, folder: Path, parts: int, *, is_held_out: bool) -> None:
        self.paths = [folder / f"{'held-out' if is_held_out else 'train'}-{part}" for part in range(parts)]
        # Each side ends its documents with a byte of its own, so that no match spans two documents.
        self.end, self.columns = (b"\xff", 2) if is_held_out else (b"\xfe", 1)
        self.pending, self.length = bytearray(), 0
        self.lines = bytearray()
        """The end of the skeleton, with its line breaks."""
        self.hashed: list[UInt64[np.ndarray, "grams columns"]] = []

    def add(self, passage: Passage) -> None:
        lines = passage.text.encode().translate(_LOWER_CASE, _IGNORED_IN_LINES)
        skeleton = lines.replace(b"\n", b"") + self.end * passage.is_last
        self.lines += lines + b"\n" + self.end + b"\n" if passage.is_last else lines
        self.pending += skeleton
        self.length += len(skeleton)
        if len(self.lines) >= BLOCK + GRAM:
            self.hash_pending()

    def hash_pending(self, is_final: bool = False) -> None:
        hashes, places = _short_lines(bytes(self.lines))
        self._keep(hashes, 2 * (places + self.length - len(self.lines) + self.lines.count(b"\n")) + 1)
        del self.lines[: max(self.lines.rfind(b"\n") + 1, len(self.lines) - GRAM - REACH)]
        while len(self.pending) >= GRAM + (0 if is_final else BLOCK):
            block = bytes(self.pending[: BLOCK + GRAM - 1])
            hashes, places = _chosen_grams(block)
            self._keep(hashes, 2 * (places + self.length - len(self.pending)))
            del self.pending[: len(block) - GRAM + 1]
        if is_final and self.hashed:
            self._write()

    def _keep(self, hashes: UInt64[np.ndarray, " grams"], places: Int[np.ndarray, " grams"]) -> None:
        self.hashed.append(np.stack([hashes, places.astype(np.uint64)][: self.columns], axis=1))
        if sum(map(len, self.hashed)) >= HELD:
            self._write()

    def _write(self) -> None:
        rows, self.hashed = np.concatenate(self.hashed), []
        rows = rows[np.argsort(rows[:, 0])] if self.columns > 1 else np.sort(rows.ravel())[:, None]
        bounds = np.array([(part << 64) // len(self.paths) for part in range(1, len(self.paths))], np.uint64)
        for path, part in zip(self.paths, np.split(rows, np.searchsorted(rows[:, 0], bounds)), strict=True):
            with path.open("ab") as file:
                file.write(part.tobytes())

    def read(self, part: int) -> Iterator[UInt64[np.ndarray, "grams columns"]]:
        if self.paths[part].exists():
            with self.paths[part].open("rb") as file:
                while data := file.read(HELD * 8 * self.columns):
                    yield np.frombuffer(data, np.uint64).reshape(-1, self.columns)

    def count(self, part: int, hashes: UInt64[np.ndarray, " grams"]) -> Int[np.ndarray, " grams"]:
        counts = np.zeros(len(hashes), np.int64)
        for rows in self.read(part):
            known = np.sort(rows[:, 0])
            first = np.searchsorted(known, hashes)
            found = np.flatnonzero(known.take(first, mode="clip") == hashes)
            counts[found] += np.searchsorted(known, hashes[found], "right") - first[found]
        return counts


def _chosen_grams(skeleton: bytes) -> tuple[UInt64[np.ndarray, " grams"], Int[np.ndarray, " grams"]]:
    """An n-gram is chosen if, of the 4-grams at its first `WINDOW` places, the first or the last ranks lowest."""
    count = len(skeleton) - GRAM + 1
    ranks = lowest = np.ndarray(count + WINDOW - 1, "<u4", skeleton, strides=(1,)) * np.uint32(0x9E3779B1)
    for doubling in range(WINDOW.bit_length() - 1):
        lowest = np.minimum(lowest[: -(1 << doubling)], lowest[1 << doubling :])
    places = np.flatnonzero((lowest == ranks[:count]) | (lowest == ranks[WINDOW - 1 :]))
    words = np.ndarray(len(skeleton) - 7, "<u8", skeleton, strides=(1,))
    hashes = np.zeros(len(places), np.uint64)
    for offset in (*range(0, GRAM - 8, 8), GRAM - 8):
        hashes = (hashes ^ (hashes >> np.uint64(29)) ^ words[offset:][places]) * _ODD
    return hashes, places


def _short_lines(lines: bytes) -> tuple[UInt64[np.ndarray, " lines"], Int[np.ndarray, " lines"]]:
    """The hashes of the finished lines in which no n-gram need be chosen, and their places without line breaks."""
    breaks = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    lengths = np.diff(breaks, prepend=-1) - 1
    numbers = np.flatnonzero((lengths > 1) & (lengths < GRAM + REACH))
    starts, lengths = (breaks - lengths)[numbers], lengths[numbers]
    words = np.ndarray(len(lines) + GRAM + REACH, "<u8", lines + bytes(GRAM + REACH + 7), strides=(1,))
    hashes = lengths.astype(np.uint64)
    for offset in range(0, GRAM + REACH, 8):
        word = words[offset:][starts] & _MASKS.take(lengths - offset, mode="clip")
        hashes = (hashes ^ (hashes >> np.uint64(29)) ^ word) * _ODD
    return hashes, starts - numbers


def _runs(mask: Bool[np.ndarray, " places"]) -> Int[np.ndarray, "runs 2"]:
    padded = np.concatenate([[False], mask, [False]])
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


def _passages(marks: UInt8[np.ndarray, " places"], longest: int) -> Bool[np.ndarray, "2 places"]:
    """Which characters lie in a leak, and which in a template. A leak is a shared passage that is more than a template
    and the few words beside it that any two documents may share."""
    started = np.cumsum([marks != 0, marks == _TEMPLATE], axis=1, dtype=np.int32)
    started[:, GRAM:] -= started[:, :-GRAM]
    is_leak, is_template = masks = started > 0
    for start, stop in _runs(is_leak).tolist():
        is_leak[start:stop] = stop - start > longest or np.count_nonzero(~is_template[start:stop]) >= GRAM
    return masks


def _with_lines(
    is_leak: Bool[np.ndarray, " places"], marks: UInt8[np.ndarray, " places"], data: bytes
) -> Bool[np.ndarray, " places"]:
    """With the short lines that also train, if most of the text is then copied. Any two texts share a few."""
    if not (marks == _SHARED).any():
        return is_leak
    lengths = np.fromiter(filter(None, map(len, data.translate(None, _IGNORED_IN_LINES).split(b"\n"))), np.int64)
    lines = np.repeat(marks[np.cumsum(lengths) - lengths], lengths)
    copied = np.count_nonzero(is_leak | (lines == _SHARED))
    return is_leak | (lines > 0) if copied >= SCRAP and 2 * copied > len(lines) else is_leak


def _without(data: bytes, is_leak: Bool[np.ndarray, " places"]) -> bytes:
    """UTF-8 text less these places of its skeleton, the scraps between them and at its edges, and torn words."""
    if not is_leak.any():
        return data
    offsets = np.append(np.flatnonzero(_COUNTS[np.frombuffer(data, np.uint8)]), len(data))
    firsts, lasts = _runs(is_leak).T
    is_apart = firsts[1:] - lasts[:-1] > 2 * REACH  # A shorter gap may be all unchosen n-grams.
    starts, stops = offsets[firsts[np.append(True, is_apart)]], offsets[lasts[np.append(is_apart, True)] - 1] + 1
    starts[0] = 0 if firsts[0] < SCRAP else starts[0]
    stops[-1] = len(data) if len(is_leak) - lasts[-1] < SCRAP else stops[-1]
    kept = []
    for number, (start, stop) in enumerate(zip([0, *stops.tolist()], [*starts.tolist(), len(data)], strict=True)):
        piece = data[start:stop].decode(errors="ignore").encode()  # A cut may fall inside a character.
        piece = _TORN_WORD.sub(b"", piece, count=1) if number else piece
        kept.append(_TORN_WORD.sub(b"", piece[::-1], count=1)[::-1] if number < len(starts) else piece)
    # One piece ends in white space and the next begins with some.
    rest = kept[0] + b"".join(piece.lstrip(b" ") for piece in kept[1:] if not piece.isspace())
    return b"" if rest.isspace() else rest
