"""Finding held-out text that also occurs in training, anywhere in a document, in bounded memory.

Both sides are reduced to their skeleton, the text without white space. About one in eight of its n-grams is hashed,
chosen by content alone (closed syncmers; Edgar, 2021), so that both sides choose the same ones. The hashes are spread
over files by their value, and one file at a time is joined.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt64

from lm_core.data.readers import Passage

GRAM = 50
"""Characters, white space aside, in the shortest shared passage that counts: about 11 words of English."""
WINDOW = 16
REACH = WINDOW - 2
"""No more n-grams than this in a row go unchosen, so every shared passage of `GRAM + REACH` characters is found."""
BLOCK = 1 << 17
"""Characters hashed at once, few enough to stay in a core's cache."""
HELD = 1 << 21
"""Hashes in memory before they go to their files."""
PARTITION = 1 << 26
"""Bytes of input for each file of hashes."""
MOST_FILES = 1024

# Without the first byte of a UTF-8 sequence, a Greek or Cyrillic letter counts as one, and a Chinese character as two.
_IGNORED = b" \t\r\n\f\v" + bytes(range(0xC0, 0x100))
_COUNTS = np.array([byte not in _IGNORED for byte in range(256)])
_TORN_WORD = re.compile(rb"^\S{1,20}(?!\S)")
_ODD = np.uint64(0x9E3779B97F4A7C15)

Passages = Iterable[tuple[str, Passage]]
"""One pass over a source: each passage with its split."""


class Leaks:
    """Searches all sources at once, in one pass over each."""

    def __init__(self, sources: dict[str, Passages], size: int, scratch: Path) -> None:
        """`size` is roughly the bytes of text, and `scratch` an empty folder that lasts as long as this object."""
        parts = min(1 + size // PARTITION, MOST_FILES)
        training, held_out = _Index(scratch, parts, is_held_out=False), _Index(scratch, parts, is_held_out=True)
        self.starts = {}
        for name, passages in sources.items():
            self.starts[name] = held_out.length
            for split, passage in passages:
                (training if split == "train" else held_out).add(passage)
        training.hash_pending(is_final=True)
        held_out.hash_pending(is_final=True)
        with (scratch / "shared").open("wb") as file:  # Written out, since a full disk kills a write to a memory map.
            file.writelines(bytes(BLOCK) for _ in range(0, held_out.length + 1, BLOCK))
        self.is_shared = np.memmap(scratch / "shared", np.bool_, "r+").view(np.ndarray)
        """For each place in the held-out skeleton, whether a chosen n-gram that also trains starts there."""
        for part in range(parts):
            for rows in training.read(part):
                known = np.sort(rows[:, 0])
                for hashes, places in map(np.transpose, held_out.read(part)):
                    nearest = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
                    self.is_shared[places[known[nearest] == hashes]] = True

    def sift(self, source: str, passages: Passages, tally: dict[str, list[int]], *, cut: bool) -> Passages:
        """Another pass, less what leaked if `cut`. `tally` gets each held-out split's leaked and total bytes."""
        place = document = self.starts[source]
        has_text = False
        for split, passage in passages:
            if split == "train":
                yield split, passage
                continue
            data = passage.text.encode()
            end = place + len(data.translate(None, _IGNORED))
            low, high = max(document, place - GRAM - REACH), end if passage.is_last else end + REACH
            found = np.flatnonzero(self.is_shared[low:high]) + (low - place)
            rest = _without(data, found) if len(found) else data
            counts = tally.setdefault(split, [0, 0])
            counts[:] = counts[0] + len(data) - len(rest), counts[1] + len(data)
            if cut and len(found):
                passage = passage._replace(text=rest.decode(errors="ignore"))  # A cut may fall inside a character.
            if has_text := has_text or bool(passage.text):
                yield split, passage
            place = end + passage.is_last
            if passage.is_last:
                document, has_text = place, False


class _Index:
    """The hashes of one side's chosen n-grams, on disk. Those of held-out text come with their places."""

    def __init__(self, folder: Path, parts: int, *, is_held_out: bool) -> None:
        self.paths = [folder / f"{'held-out' if is_held_out else 'train'}-{part}" for part in range(parts)]
        # Each side ends its documents with a byte of its own, so that no match spans two documents.
        self.end, self.columns = (b"\xff", 2) if is_held_out else (b"\xfe", 1)
        self.pending, self.length = bytearray(), 0
        self.hashed: list[UInt64[np.ndarray, "grams columns"]] = []

    def add(self, passage: Passage) -> None:
        skeleton = passage.text.encode().translate(None, _IGNORED) + self.end * passage.is_last
        self.pending += skeleton
        self.length += len(skeleton)
        if len(self.pending) >= BLOCK + GRAM:
            self.hash_pending()

    def hash_pending(self, is_final: bool = False) -> None:
        while len(self.pending) >= GRAM + (0 if is_final else BLOCK):
            block = bytes(self.pending[: BLOCK + GRAM - 1])
            hashes, places = _chosen_grams(block)
            places = (places + (self.length - len(self.pending))).astype(np.uint64)
            self.hashed.append(np.stack([hashes, places][: self.columns], axis=1))
            del self.pending[: len(block) - GRAM + 1]
            if sum(map(len, self.hashed)) >= HELD:
                self._write()
        if is_final and self.hashed:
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


def _without(data: bytes, grams: Int[np.ndarray, " grams"]) -> bytes:
    """UTF-8 text less the n-grams at these places of its skeleton, the unchosen ones beside them, and torn words."""
    offsets = np.concatenate([[-1], np.flatnonzero(_COUNTS[np.frombuffer(data, np.uint8)]), [len(data)]])
    is_apart = np.diff(grams) > GRAM + 2 * REACH
    firsts = np.concatenate([grams[:1], grams[1:][is_apart]]) - REACH
    lasts = np.concatenate([grams[:-1][is_apart], grams[-1:]]) + GRAM + REACH
    starts = offsets[np.clip(firsts + 1, 0, len(offsets) - 1)].clip(0)
    stops = offsets[np.clip(lasts, 0, len(offsets) - 1)] + 1
    kept = []
    for number, (start, stop) in enumerate(zip([0, *stops.tolist()], [*starts.tolist(), len(data)], strict=True)):
        piece = _TORN_WORD.sub(b"", data[start:stop], count=1) if number else data[start:stop]
        kept.append(_TORN_WORD.sub(b"", piece[::-1], count=1)[::-1] if number < len(starts) else piece)
    # One piece ends in white space and the next begins with some.
    rest = kept[0] + b"".join(piece.lstrip(b" ") for piece in kept[1:] if not piece.isspace())
    return b"" if rest.isspace() else rest
