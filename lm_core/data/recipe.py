"""Raw files, and how they become a prepared corpus."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from lm_core.data.config import UNNAMED, DataConfig
from lm_core.data.encode import encode
from lm_core.data.files import File, content_hash, find_files, localise, stamps
from lm_core.data.meter import Meter
from lm_core.data.readers import read
from lm_core.data.splits import Inputs, Splitter
from lm_core.data.store import FORMAT_VERSION, SPLITS, SplitWriter, describe_source, split_path, write_manifest
from lm_core.data.tokenizer import Tokenizer
from lm_core.data.vocabulary import fixed_tokenizer, learn_tokenizer
from lm_core.errors import require
from lm_core.storage.cache import build_once, hash_of, is_filled
from lm_core.storage.paths import cache_folder

log = logging.getLogger(__name__)

REVISION = 1
"""Raise it when the same files and settings come to give other tokens, so that cached corpora are not reused."""
ANNOUNCED_BYTES = 10_000_000


class Recipe:
    def __init__(
        self, sources: dict[str, DataConfig], config: DataConfig, tokenizer: Tokenizer | None, meter: Meter
    ) -> None:
        self.config, self.meter = config, meter
        self.labels = {name: ", ".join(source.paths) for name, source in sources.items()}
        self.sources = {name: _inputs(source, meter) for name, source in sources.items()}
        self.files = [file for inputs in self.sources.values() for files in inputs.values() for file in files]
        self.tokenizer = tokenizer or fixed_tokenizer(config.tokenizer)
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
        vocabulary = _definition(tokenizer) if tokenizer else (config.tokenizer, learning.get(config.tokenizer))
        return hash_of([FORMAT_VERSION, REVISION, self.contents, vocabulary, self._fractions])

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
        if (
            self.tokenizer
            and is_filled(learned)
            and _definition(Tokenizer.load(learned)) == _definition(self.tokenizer)
        ):
            return learned
        return build_once(cache_folder("corpora") / self.key[:32], self.write)

    def write(self, folder: Path) -> None:
        size = sum(file.size for file in self.files)
        if size > ANNOUNCED_BYTES:
            log.info(f"Preparing {size / 1e6:,.0f} MB of input. This is done once.")
        for name, inputs in self.sources.items():
            for split, files in inputs.items():
                require_text(files, self.labels[name] if split == "train" else files[0].path)
        splitter = Splitter(self.sources, self.config, self.meter)
        self.meter.start("Learning the vocabulary", size)
        tokenizer = self.tokenizer or learn_tokenizer(splitter, self.config)
        self.meter.start("Tokenizing", size)
        sources = {name: self._write_source(folder, name, splitter, tokenizer) for name in self.sources}
        require(
            stamps(self.files) == self.stamps,
            f"{', '.join(self.labels.values())} changed while being prepared. Start again once it is complete.",
        )
        for name, warning in splitter.warnings.items():
            log.warning(warning if name == UNNAMED else f"{name}: {warning}")
        write_manifest(folder, sources, tokenizer, self.key, self.split_rule)

    def _write_source(self, folder: Path, name: str, splitter: Splitter, tokenizer: Tokenizer) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            files = {split: stack.enter_context(split_path(folder, name, split).open("wb")) for split in SPLITS}
            writers = {split: SplitWriter(file, tokenizer.vocab_size) for split, file in files.items()}
            encode(splitter.passages(name), tokenizer, writers)
            filled = {split: writer for split, writer in writers.items() if writer.length > writer.documents}
            source = describe_source(filled, tokenizer)
        for split in writers.keys() - filled.keys():
            split_path(folder, name, split).unlink()
            require(split == "test", self._too_small(name, split))
        return source

    def _too_small(self, name: str, split: str) -> str:
        if len(self.sources[name]) > 1 and (split == "train" or split in self.sources[name]):
            return f"{self.labels[name]} leaves nothing for {split}: all of it is held out elsewhere. Use other text."
        return (
            f"{self.labels[name]} is too small to split: nothing falls to {split}. Add text, "
            f"{'lower' if split == 'train' else 'raise'} data.validation_fraction, or give a data.validation_path."
        )


def require_text(files: list[File], label: str) -> None:
    quiet = Meter(lambda stage, done, total: None)
    require(any(next(read(file, quiet), None) for file in files), f"{label} is empty. Give it some text.")


def _definition(tokenizer: Tokenizer) -> tuple[Any, ...]:
    return tokenizer.backend.to_str(), tokenizer.start_id, tokenizer.end_id, tokenizer.split_special_tokens


def _inputs(source: DataConfig, meter: Meter) -> Inputs:
    given = {"train": source.paths, "validation": (source.validation_path,), "test": (source.test_path,)}
    return {
        split: find_files([localise(path, meter) for path in paths if path], source)
        for split, paths in given.items()
        if any(paths)
    }
