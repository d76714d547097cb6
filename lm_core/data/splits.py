"""Which split each document goes to. Documents that are equal, white space aside, never go to two."""

import array
import bisect
import collections
import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm_core.data.brown import BENGIO_WORDS
from lm_core.data.config import DataConfig
from lm_core.data.files import File
from lm_core.data.readers import SEPARATED, Passage, read
from lm_core.data.selection import Inputs
from lm_core.data.store import SPLITS
from lm_core.data.streams import RECORD_LIMIT
from lm_core.storage.meter import Meter

SHORTEST_CUT = 10_000
"""Characters. A shorter record is never cut by position."""

Span = tuple[str, int, int]
"""A split, and the range of a document's characters that it gets."""


class Document(NamedTuple):
    key: int
    length: int
    passages: Iterable[Passage]


class Splitter:
    """A document's hash picks its split. Running text that is too large a share for that is cut by position."""

    def __init__(self, sources: dict[str, Inputs], config: DataConfig, meter: Meter) -> None:
        self.sources, self.config, self.meter = sources, config, meter
        self.ends = 1 - (config.validation_fraction + config.test_fraction), 1 - config.test_fraction
        self.counts: collections.Counter[str] = collections.Counter()
        """What the latest pass met that the report mentions: blank records, copies and end markers."""
        self.repeats: dict[str, tuple[int, int, int]] = {}
        """For each held-out split of makemore's shuffle: the items that also train, all items, and their bytes."""

        running = [file for file in self.files() if file.format == "text"]
        meter.start("Measuring", sum(file.size for file in running))
        self.measured: dict[File, dict[int, tuple[int, int]]] = {file: {} for file in running}
        """The key and length of a text file's documents by their number, short ones between separators aside."""
        self.short_lengths = {file: self._measure_file(file) for file in self.measured}
        self.validates: set[int] = set()
        self.to_cut = {key for inputs in sources.values() for key in self._too_large(inputs)}

        own = {
            split: [file for inputs in sources.values() for file in inputs.get(split, [])] for split in SPLITS[:0:-1]
        }
        meter.start("Reading held-out files", sum(file.size for files in own.values() for file in files))
        self.reserved = {
            split: _sorted(document.key for document in self._documents(files)) for split, files in own.items() if files
        }

        # A source with its own validation files trains on the share that would have validated. Another may not.
        self.held_out: set[tuple[int, str]] = set()
        for split in SPLITS[1:]:
            others = [file for inputs in sources.values() if split not in inputs for file in inputs["train"]]
            if others and any(split in inputs for inputs in sources.values()):
                meter.start("Comparing sources", sum(file.size for file in others))
                for document in self._documents(others):
                    self.held_out.update((document.key, to) for to, _, _ in self._spans(document) if to == split)

    def files(self) -> list[File]:
        return [file for inputs in self.sources.values() for files in inputs.values() for file in files]

    @property
    def is_bengio(self) -> bool:
        return self.config.split == "bengio" and [file.compression for file in self.files()] == ["brown"]

    @property
    def is_makemore(self) -> bool:
        is_shared_out = all(len(inputs) == 1 for inputs in self.sources.values())
        return self.config.split == "makemore" and is_shared_out and not self.measured

    def passages(self, source: str) -> Iterator[tuple[str, Passage]]:
        """One pass over a source. Each passage comes with its split, and a document's come together."""
        inputs = self.sources[source]
        self.counts.clear()
        if self.is_makemore:
            yield from self._shuffled(source)
            return
        if self.is_bengio:
            yield from self._by_words(*inputs["train"])
            return
        for given_as, files in inputs.items():
            for document in self._documents(files):
                if self._reserved_for(document.key) != given_as:
                    self.counts["copies"] += 1
                elif given_as != "train":
                    yield from ((given_as, passage) for passage in document.passages)
                elif len(inputs) > 1:
                    yield from _cut(document.passages, self._spans_beside(inputs, document))
                else:
                    yield from _cut(document.passages, self._spans(document))

    def _measure_file(self, file: File) -> int:
        """Fills in `measured`, and returns the characters of the documents that it leaves out."""
        short = 0
        for number, (first, passages) in enumerate(_grouped(read(file, self.meter))):
            key, length = _measure(passages)
            if first.file.format == SEPARATED and length < SHORTEST_CUT:
                short += length
            else:
                self.measured[file][number] = key, length
        return short

    def _documents(self, files: list[File]) -> Iterator[Document]:
        for file in files:
            passages = read(file, self.meter, self.counts)
            if file.format != "text":
                yield from (Document(*_measure([passage]), [passage]) for passage in passages)
                continue
            for number, (_, document) in enumerate(_grouped(passages)):
                if number in self.measured[file]:
                    yield Document(*self.measured[file][number], document)
                else:
                    yield Document(*_measure(held := list(document)), held)

    def _reserved_for(self, key: int) -> str:
        """Test before validation, where a document is in the files of both."""
        for split, keys in self.reserved.items():
            if (index := bisect.bisect_left(keys, key)) < len(keys) and keys[index] == key:
                return split
        return "train"

    def _by_hash(self, key: int) -> str:
        draw = (key >> 16) / 2**48
        return "validation" if key in self.validates else SPLITS[(draw >= self.ends[0]) + (draw >= self.ends[1])]

    def _by_position(self, length: int) -> list[Span]:
        first, second = (int(length * end) for end in self.ends)
        return [("train", 0, first), ("validation", first, second), ("test", second, length)]

    def _spans(self, document: Document) -> list[Span]:
        if document.key in self.to_cut:
            return self._by_position(document.length)
        return [(self._by_hash(document.key), 0, document.length)]

    def _spans_beside(self, inputs: Inputs, document: Document) -> list[Span]:
        """The share of a split that the user gave files for goes to training, unless another source holds it out."""
        spans: list[Span] = []
        for split, start, stop in self._spans(document):
            if split in inputs and (document.key, split) in self.held_out:
                continue
            split = "train" if split in inputs else split
            if spans and spans[-1][0] == split and spans[-1][2] == start:
                start = spans.pop()[1]
            spans.append((split, start, stop))
        return spans

    def _too_large(self, inputs: Inputs) -> list[int]:
        """Running texts that would fill half of a held-out split alone. Without any, and if there are so few
        documents that hashing leaves a split empty, all that are long enough to cut."""
        files = inputs["train"]
        lengths = dict(each for file in files for each in self.measured.get(file, {}).values())
        records = sum(self.short_lengths.get(file, file.size) for file in files)
        share = max(self.config.validation_fraction, self.config.test_fraction) / 2
        limit = min(RECORD_LIMIT, share * (records + sum(lengths.values())))
        if large := [key for key, length in lengths.items() if length > limit]:
            return large
        empty = {"train"} if "validation" in inputs else {"train", "validation"}
        highest = count = 0
        for document in self._documents(files):
            empty.discard(self._by_hash(document.key))
            if not empty:
                return []
            if document.key in lengths or document.length >= SHORTEST_CUT:
                large.append(document.key)
            highest, count = max(highest, document.key), count + 1
        is_enough = count * self.config.validation_fraction >= 1 or any(self.short_lengths.get(file) for file in files)
        if not large and "validation" in empty and is_enough and self.config.revision > 1:
            self.validates.add(highest)  # Short documents stay whole, and one validates in spite of the hash's luck.
        return large

    def _by_words(self, file: File) -> Iterator[tuple[str, Passage]]:
        words = "".join(passage.text for passage in read(file, self.meter)).split()
        return ((split, Passage(" ".join(words[part]), file, 1)) for split, part in BENGIO_WORDS.items())

    def _shuffled(self, source: str) -> Iterator[tuple[str, Passage]]:
        """The split of "Makemore Part 2", which holds the whole list in memory."""
        items = [passage for file in self.sources[source]["train"] for passage in read(file, self.meter, self.counts)]
        random.Random(42).shuffle(items)
        splits = {split: items[start:stop] for split, start, stop in self._by_position(len(items))}
        seen = {item.text for item in splits["train"]}
        for split in SPLITS[1:]:
            leaked = [item.text for item in splits[split] if item.text in seen]
            self.repeats[split] = len(leaked), len(splits[split]), len("".join(leaked).encode())
        return ((split, item) for split, items in splits.items() for item in items)


def _grouped(passages: Iterator[Passage]) -> Iterator[tuple[Passage, Iterator[Passage]]]:
    """Each document's first passage, and all of its passages. Those that the caller does not read are skipped."""

    def document(passage: Passage) -> Iterator[Passage]:
        yield passage
        while not passage.is_last:
            yield (passage := next(passages))

    for first in passages:
        yield first, (rest := document(first))
        collections.deque(rest, maxlen=0)


def _sorted(keys: Iterable[int]) -> Sequence[int]:
    """In 8 bytes each, where a set would take 100."""
    packed = array.array("Q", keys)
    np.asarray(packed).sort()
    return packed


def _measure(passages: Iterable[Passage]) -> tuple[int, int]:
    """A document's key, and its length in characters."""
    digest, length = hashlib.sha256(), 0
    for passage in passages:
        digest.update(passage.text.encode().translate(None, b" \t\r\n"))
        length += len(passage.text)
    return int.from_bytes(digest.digest()[:8]), length


def _cut(passages: Iterable[Passage], spans: list[Span]) -> Iterator[tuple[str, Passage]]:
    position = 0
    for whole, file, line, _ in passages:
        for split, start, stop in spans:
            skipped = max(start - position, 0)
            if text := whole[skipped : max(stop - position, 0)]:
                is_last = stop <= position + len(whole)
                yield split, Passage(text, file, line + whole.count("\n", 0, skipped), is_last)
        position += len(whole)
