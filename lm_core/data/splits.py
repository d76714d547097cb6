"""Which split each document goes to. Documents that are equal, white space aside, never go to two."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lm_core.data.brown import BENGIO_WORDS
from lm_core.data.config import DataConfig
from lm_core.data.files import File
from lm_core.data.meter import Meter
from lm_core.data.readers import RECORD_LIMIT, Passage, read
from lm_core.data.store import SPLITS

SHORTEST_CUT = 10_000
"""Characters. A shorter record is never cut by position."""

Inputs = dict[str, list[File]]
"""A source's files. Those under "train" are shared out; any under "validation" and "test" are the user's own."""
Span = tuple[str, int, int]
"""A split, and the range of a document's characters that it gets."""


class Document(NamedTuple):
    key: bytes
    length: int
    passages: Iterable[Passage]


class Splitter:
    """A document's hash picks its split. Running text that is too large a share for that is cut by position."""

    def __init__(self, sources: dict[str, Inputs], config: DataConfig, meter: Meter) -> None:
        self.sources, self.config, self.meter = sources, config, meter
        self.ends = 1 - (config.validation_fraction + config.test_fraction), 1 - config.test_fraction
        self.warnings: dict[str, str] = {}

        running = [file for file in self.files() if file.format == "text"]
        meter.start("Measuring", sum(file.size for file in running))
        self.measured = {file: _measure(read(file, meter)) for file in running}
        self.to_cut = {key for inputs in sources.values() for key in self._too_large(inputs)}

        own = [(split, inputs.get(split, [])) for split in SPLITS[1:] for inputs in sources.values()]
        meter.start("Reading held-out files", sum(file.size for _, files in own for file in files))
        self.reserved = {document.key: split for split, files in own for document in self._documents(files)}

        # A source with its own validation files trains on the share that would have validated. Another may not.
        self.held_out: set[tuple[bytes, str]] = set()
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

    def passages(self, source: str) -> Iterator[tuple[str, Passage]]:
        """One pass over a source. Each passage comes with its split, and a document's come together."""
        inputs, dropped = self.sources[source], 0
        if self.config.split == "makemore" and all(file.format != "text" for file in inputs["train"]):
            yield from self._shuffled(source)
            return
        if self.is_bengio:
            yield from self._by_words(*inputs["train"])
            return
        for given_as, files in inputs.items():
            for document in self._documents(files):
                if self.reserved.get(document.key, "train") != given_as:
                    dropped += 1
                elif given_as != "train":
                    yield from ((given_as, passage) for passage in document.passages)
                elif len(inputs) > 1:
                    yield from _cut(document.passages, self._spans_beside(inputs, document))
                else:
                    yield from _cut(document.passages, self._spans(document))
        if dropped:
            self.warnings[source] = f"Left out {dropped:,} documents that are also in a held-out file."

    def _documents(self, files: list[File]) -> Iterator[Document]:
        for file in files:
            if file.format != "text":
                yield from (Document(*_measure([passage]), [passage]) for passage in read(file, self.meter))
            elif self.measured[file][1]:
                yield Document(*self.measured[file], read(file, self.meter))

    def _by_hash(self, key: bytes) -> str:
        draw = int.from_bytes(key[:6]) / 2**48
        return SPLITS[(draw >= self.ends[0]) + (draw >= self.ends[1])]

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

    def _too_large(self, inputs: Inputs) -> list[bytes]:
        """Running texts that would fill half of a held-out split alone. Without any, and if there are so few
        documents that hashing leaves a split empty, all that are long enough to cut."""
        files = inputs["train"]
        lengths = dict(self.measured[file] for file in files if file.format == "text")
        records = sum(file.size for file in files if file.format != "text")
        share = max(self.config.validation_fraction, self.config.test_fraction) / 2
        limit = min(RECORD_LIMIT, share * (records + sum(lengths.values())))
        if large := [key for key, length in lengths.items() if length > limit]:
            return large
        empty = {"train"} if "validation" in inputs else {"train", "validation"}
        for document in self._documents(files):
            empty.discard(self._by_hash(document.key))
            if not empty:
                return []
            if document.key in lengths or document.length >= SHORTEST_CUT:
                large.append(document.key)
        return large

    def _by_words(self, file: File) -> Iterator[tuple[str, Passage]]:
        words = "".join(passage.text for passage in read(file, self.meter)).split()
        return ((split, Passage(" ".join(words[part]), file, 1)) for split, part in BENGIO_WORDS.items())

    def _shuffled(self, source: str) -> Iterator[tuple[str, Passage]]:
        """The split of "Makemore Part 2", which holds the whole list in memory."""
        items = [passage for file in self.sources[source]["train"] for passage in read(file, self.meter)]
        random.Random(42).shuffle(items)
        splits = {split: items[start:stop] for split, start, stop in self._by_position(len(items))}
        seen = {item.text for item in splits["train"]}
        if leaked := sum(item.text in seen for item in splits["validation"]):
            self.warnings[source] = (
                f"data.split=makemore puts {leaked:,} of {len(splits['validation']):,} validation items in the "
                "training split too, as the article does. data.split=hash keeps them apart."
            )
        return ((split, item) for split, items in splits.items() for item in items)


def _measure(passages: Iterable[Passage]) -> tuple[bytes, int]:
    """A document's key, and its length in characters."""
    digest, length = hashlib.sha256(), 0
    for passage in passages:
        digest.update(passage.text.encode().translate(None, b" \t\r\n"))
        length += len(passage.text)
    return digest.digest()[:16], length


def _cut(passages: Iterable[Passage], spans: list[Span]) -> Iterator[tuple[str, Passage]]:
    position = 0
    for whole, file, line, _ in passages:
        for split, start, stop in spans:
            skipped = max(start - position, 0)
            if text := whole[skipped : max(stop - position, 0)]:
                is_last = stop <= position + len(whole)
                yield split, Passage(text, file, line + whole.count("\n", 0, skipped), is_last)
        position += len(whole)
