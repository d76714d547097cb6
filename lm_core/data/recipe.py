"""Raw files, and how they become a prepared corpus."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lm_core.data.config import DataConfig
from lm_core.data.encode import encode
from lm_core.data.files import File, content_hash, stamps
from lm_core.data.leaks import Leaks, Passages
from lm_core.data.readers import SEPARATED, read
from lm_core.data.report import Report, percent
from lm_core.data.selection import Selection
from lm_core.data.splits import Splitter
from lm_core.data.store import (
    FORMAT_VERSION,
    SPLITS,
    Corpus,
    SplitWriter,
    describe_source,
    inner_ends_path,
    read_corpus,
    split_path,
    write_manifest,
)
from lm_core.data.tokenizer import Tokenizer
from lm_core.data.vocabulary import fixed_tokenizer, learn_tokenizer
from lm_core.errors import require
from lm_core.storage.cache import cached, hash_of, is_filled
from lm_core.storage.meter import QUIET, Meter
from lm_core.storage.paths import cache_folder

log = logging.getLogger(__name__)

KEPT_BY_SETTING = "Without data.keep_leaks it is cut."
ANNOUNCED_BYTES = 10_000_000
LARGEST_CUT = 0.95
"""Where a larger share of a held-out split leaked, what is left is scraps, and no sample of the corpus."""


class Recipe:
    def __init__(
        self, sources: dict[str, DataConfig], config: DataConfig, tokenizer: Tokenizer | None, meter: Meter
    ) -> None:
        self.config, self.meter = config, meter
        self.labels = {name: ", ".join(source.paths) for name, source in sources.items()}
        self.selections = {name: Selection(source, meter) for name, source in sources.items()}
        self.sources = {name: selection.inputs for name, selection in self.selections.items()}
        self.files = [file for inputs in self.sources.values() for files in inputs.values() for file in files]
        self.tokenizer = tokenizer or fixed_tokenizer(config.tokenizer)
        if self.tokenizer:  # Revision 1 spelt out every special token.
            self.tokenizer = replace(self.tokenizer, format=1) if config.revision == 1 else self.tokenizer.upgraded()
        self.stamps = stamps(self.files)
        self.contents = [
            (name, split, content_hash(files, meter))
            for name, inputs in self.sources.items()
            for split, files in inputs.items()
        ]
        self.key = self._key(self.tokenizer)

    def _key(self, tokenizer: Tokenizer | None) -> str:
        """Equal for recipes that give the same corpus, wherever their files lie."""
        config = self.config
        learning = {"word": config.min_count, "bpe": (config.vocab_size, config.bpe_bytes)}
        vocabulary = tokenizer.files() if tokenizer else (config.tokenizer, learning.get(config.tokenizer))
        return hash_of([FORMAT_VERSION, config.revision, self.contents, vocabulary, self._fractions, config.keep_leaks])

    @property
    def _fractions(self) -> dict[str, Any]:
        return {name: getattr(self.config, name) for name in ("split", "validation_fraction", "test_fraction")}

    @property
    def split_rule(self) -> dict[str, Any] | None:
        """Corpora with the same rule put a document in the same split. None where more than its text decides."""
        is_by_text = self.config.split == "hash" and all(len(inputs) == 1 for inputs in self.sources.values())
        return self._fractions if is_by_text else None

    def cached(self) -> Path:
        # A resumed run brings the tokenizer that was learned here before.
        learned = cache_folder("corpora") / self._key(None)[:32]
        if self.tokenizer and is_filled(learned) and Tokenizer.load(learned).files() == self.tokenizer.files():
            return learned
        return cached("corpora", self.key, self.write)

    def open(self, folder: Path | None = None) -> Corpus:
        """From `folder` or the cache, which goes by content, so the report names the files as they are now."""
        corpus = read_corpus(folder or self.cached())
        sources = {
            name: replace(source, report=source.report | self.selections[name].report())
            for name, source in corpus.sources.items()
        }
        return replace(corpus, sources=sources)

    def write(self, folder: Path) -> None:
        size = sum(file.size for file in self.files)
        if size > ANNOUNCED_BYTES:
            log.info(f"Preparing {size / 1e6:,.0f} MB of input. This is done once.")
        for name, inputs in self.sources.items():
            for split, files in inputs.items():
                require_text(files, self.labels[name] if split == "train" else files[0].path)
        _require_separators(self.files)
        splitter = Splitter(self.sources, self.config, self.meter)
        self.meter.start("Learning the vocabulary", size)
        tokenizer = self.tokenizer or learn_tokenizer(splitter, self.config)
        self.meter.start("Searching for leaks", size)
        with searching({name: splitter.passages(name) for name in self.sources}, size, folder) as leaks:
            self.meter.start("Tokenizing", size)
            sources = {name: self._write_source(folder, name, splitter, tokenizer, leaks) for name in self.sources}
        require(
            stamps(self.files) == self.stamps,
            f"{', '.join(self.labels.values())} changed while being prepared. Start again once it is complete.",
        )
        write_manifest(folder, sources, tokenizer, self.key, None if splitter.validates else self.split_rule)

    def _write_source(
        self, folder: Path, name: str, splitter: Splitter, tokenizer: Tokenizer, leaks: Leaks
    ) -> dict[str, Any]:
        kept_by = KEPT_BY_SETTING if self.config.keep_leaks else None
        if splitter.is_makemore or splitter.is_bengio:
            kept_by = f"data.split={self.config.split} copies a published split; data.split=hash keeps them apart."
        elif self.config.revision == 1:
            kept_by = "data.revision=1 keeps the splits of an earlier release."
        source = write_source(folder, name, splitter.passages(name), tokenizer, leaks, kept_by)
        report = source["report"] = self.selections[name].report() | dict(splitter.counts) | source["report"]
        if splitter.is_bengio and not self.tokenizer and self.config.tokenizer in ("word", "bpe"):
            report["vocabulary_leaks"] = True
        for split, (leaked, items, size) in splitter.repeats.items():
            if leaked and size >= report["leaks"][split]["bytes"]:
                share = size / source["splits"][split]["bytes"]
                report["leaks"][split] |= {"bytes": size, "share": share, "items": (leaked, items)}
        require_text_left(report, self.labels[name])
        for split in SPLITS[:2]:
            require(split in source["splits"], self._too_small(name, split, report.get("blank", 0)))
        return source

    def _too_small(self, name: str, split: str, blank: int) -> str:
        if split in self.sources[name] and split != "train":
            return (
                f"Every validation document of {self.labels[name]} is also in a test file, which leaves nothing to "
                "validate on. Give only the training files as data.path and the test files as data.test_path, so that "
                "a share of the training files validates. Or give other text as data.validation_path."
            )
        if split == "train" and len(self.sources[name]) > 1:
            return (
                f"{self.labels[name]} leaves nothing for train: all of it is held out elsewhere. Give other held-out "
                "files, or give none and set data.pool_splits."
            )
        skipped = f" The text of {blank:,} records is blank or null." if blank else ""
        return (
            f"{self.labels[name]} is too small to split: nothing falls to {split}.{skipped} Add text, "
            f"{'lower' if split == 'train' else 'raise'} data.validation_fraction, or give a data.validation_path."
        )


@contextlib.contextmanager
def searching(sources: dict[str, Passages], size: int, folder: Path) -> Iterator[Leaks]:
    """Its scratch files lie beside the corpus, since the system's temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        leaks = Leaks(sources, size, Path(scratch))
        yield leaks
        del leaks.marks  # A network file system cannot delete a file that is still mapped.


def write_source(
    folder: Path, name: str, passages: Passages, tokenizer: Tokenizer, leaks: Leaks, kept_by: str | None
) -> dict[str, Any]:
    """Writes the splits that have text, and returns their manifest entry. Leaks are cut unless `kept_by` says why."""
    tally: dict[str, list[int]] = {}
    with contextlib.ExitStack() as stack:
        files = {split: stack.enter_context(split_path(folder, name, split).open("wb")) for split in SPLITS}
        writers = {split: SplitWriter(file, tokenizer.vocab_size) for split, file in files.items()}
        encode(leaks.sift(name, passages, tally, cut=not kept_by), tokenizer, writers)
        filled = {split: writer for split, writer in writers.items() if writer.length > writer.documents}
        source = describe_source(filled, tokenizer)
    for split, writer in filled.items():
        if writer.inner_ends:
            np.save(inner_ends_path(split_path(folder, name, split)), np.asarray(writer.inner_ends, "<i8"))
    for split in writers.keys() - filled.keys():
        split_path(folder, name, split).unlink()
    found = {
        split: {"bytes": leaked, "share": leaked / size} | ({"templates": templates / skeleton} if templates else {})
        for split, (leaked, size, templates, skeleton) in tally.items()
        if size
    }
    return source | {"report": {"leaks": {s: found[s] for s in SPLITS if s in found}, "leaks_kept_by": kept_by}}


def require_text_left(report: Report, label: str) -> None:
    for split, leak in report["leaks"].items():
        require(
            report["leaks_kept_by"] or leak["share"] <= LARGEST_CUT,
            f"{percent(leak['share'])} of the {split} text of {label} also occurs in the training split, which leaves "
            f"too little to score. Remove the copies, or give other text as data.{split}_path. To score on text that "
            "was trained on, set data.keep_leaks.",
        )


def _require_separators(files: list[File]) -> None:
    for separator in {file.separator for file in files if file.format == "text" and file.separator}:
        passages = (passage for file in files if file.separator == separator for passage in read(file, QUIET))
        require(
            any(passage.file.format == SEPARATED for passage in passages),
            f"The separator '{separator}' is in none of the text files. Correct data.separator, or leave it out.",
        )


def require_text(files: list[File], label: str) -> None:
    require(any(next(read(file, QUIET), None) for file in files), f"{label} is empty. Give it some text.")
