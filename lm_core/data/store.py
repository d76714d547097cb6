"""The token store: a prepared corpus on disk, read through memory maps. docs/corpus-format.md describes the format."""

import array
import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import Integer

from lm_core.data.config import UNNAMED
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError, require
from lm_core.storage.cache import hash_of

FORMAT_VERSION = 2
MANIFEST = "corpus.json"
SPLITS = ("train", "validation", "test")
CHECKED_AT_LOAD = 1 << 24
"""A split with more ids than this is checked as it is read, so that a start does not wait for all of it."""
INNER_END = -2
"""Stands in for an end token inside a document, such as the end of a turn, which must not pass for a boundary."""


@dataclass(frozen=True)
class Split:
    stream: Integer[np.ndarray, " ids"]
    """Every document, each followed by the end token. Read as a ring, so the first one follows an end token too."""
    tokens: int
    """How many are scored: all but the last end token of running text."""
    bytes: int
    """Size of the text in UTF-8."""
    documents: int
    vocab_size: int | None = None
    path: str = ""
    inner_ends: Integer[np.ndarray, " places"] = field(default_factory=lambda: np.zeros(0, np.int64))
    """Where the text itself spelt the end token in the middle of a document, in rising order."""

    def read(self, places: Integer[np.ndarray, "*shape"]) -> Integer[np.ndarray, "*shape"]:
        """The ids at these places of the ring, with `INNER_END` at those of `inner_ends`."""
        ids = self.checked(np.take(self.stream, places, mode="wrap")).astype(np.int32)
        if len(self.inner_ends):
            places = places % len(self.stream)
            ids[np.take(self.inner_ends, np.searchsorted(self.inner_ends, places), mode="clip") == places] = INNER_END
        return ids

    def checked(self, ids: Integer[np.ndarray, "*shape"]) -> Integer[np.ndarray, "*shape"]:
        """`ids`, which were read from the stream. JAX would take one that is too large for the last that exists."""
        if self.vocab_size is not None and (largest := ids.max(initial=0)) >= self.vocab_size:
            raise UserError(
                f"{self.path} holds the id {largest}, outside the vocabulary of {self.vocab_size}. {_PREPARE_AGAIN}"
            )
        return ids


@dataclass(frozen=True)
class Source:
    splits: dict[str, Split]
    weight: float = 1.0
    fingerprint: str = ""
    report: dict[str, Any] = field(default_factory=dict)
    """What was read, left out and leaked. A corpus of format 1 has none."""


@dataclass(frozen=True)
class Corpus:
    sources: dict[str, Source]
    """By name, in the order of their domain ids. A corpus that is no mixture has one."""
    tokenizer: Tokenizer
    fingerprint: str
    """A hash of the tokens, of what they mean and of the sources' names. The weights are no part of it."""

    @property
    def reports(self) -> dict[str, dict[str, Any]]:
        return {name: source.report for name, source in self.sources.items()}

    @property
    def documents(self) -> int:
        return sum(split.documents for source in self.sources.values() for split in source.splits.values())

    @property
    def tokens(self) -> int:
        return sum(split.tokens for source in self.sources.values() for split in source.splits.values())


def combined_fingerprint(sources: dict[str, str]) -> str:
    return sources[UNNAMED] if list(sources) == [UNNAMED] else hash_of(list(sources.items()))


class SplitWriter:
    """Appends ids to a .npy file. Whoever encodes the text keeps the counts."""

    def __init__(self, file: IO[bytes], vocab_size: int) -> None:
        self.file, self.dtype = file, np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
        self.digest = hashlib.sha256()
        self.length = self.bytes = self.documents = 0
        self.ends_in_running_text = False
        self.inner_ends = array.array("q")
        self.write_header()

    def write_header(self) -> None:
        """NumPy pads a header so that it can be written again with any length."""
        self.file.seek(0)
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.length,)}
        np.lib.format.write_array_header_1_0(self.file, header)
        self.offset = self.file.tell()

    def append(self, ids: Integer[np.ndarray, " ids"], inner_ends: Sequence[int] = ()) -> None:
        """`inner_ends` count from the first of these ids."""
        self.inner_ends.extend(self.length + place for place in inner_ends)
        data = ids.astype(self.dtype).data
        self.file.write(data)
        self.digest.update(data)
        self.length += len(ids)

    def finish(self) -> dict[str, int]:
        self.write_header()
        self.file.flush()
        sizes = {"tokens": self.length - self.ends_in_running_text, "bytes": self.bytes, "documents": self.documents}
        return sizes | ({"inner_ends": len(self.inner_ends)} if self.inner_ends else {})


def split_path(folder: Path, source: str, split: str) -> Path:
    return folder / f"{source}.{split}.npy"


def inner_ends_path(split: Path) -> Path:
    return split.with_suffix(".inner_ends.npy")


def describe_source(writers: dict[str, SplitWriter], tokenizer: Tokenizer) -> dict[str, Any]:
    """A source's entry in the manifest."""
    digests = [writer.digest.digest() + np.asarray(writer.inner_ends, "<i8").tobytes() for writer in writers.values()]
    return {
        "fingerprint": hashlib.sha256(b"".join([tokenizer.fingerprint.encode(), *digests])).hexdigest(),
        "splits": {split: writer.finish() for split, writer in writers.items()},
    }


def write_manifest(folder: Path, sources: dict[str, Any], tokenizer: Tokenizer, recipe: str, split_rule: Any) -> None:
    tokenizer.save(folder)
    manifest = {
        "format_version": FORMAT_VERSION,
        "fingerprint": combined_fingerprint({name: source["fingerprint"] for name, source in sources.items()}),
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "recipe": recipe,
        "split_rule": split_rule,
        "sources": sources,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def is_prepared(folder: str | Path) -> bool:
    """Raw text may be named corpus.json too, and a damaged manifest is known by the tokens beside it."""
    path = os.path.join(folder, MANIFEST)
    return os.path.isfile(path) and (is_versioned(path) or any(Path(folder).glob("*.train.npy")))


def is_versioned(path: str) -> bool:
    """Whether a file begins as a corpus's manifest and a run's record do."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return bool(_MANIFEST_START.match(file.read(100)))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from error
    require(
        version <= FORMAT_VERSION,
        f"{folder} is a corpus in format {version}, and this Octavo reads up to format {FORMAT_VERSION}. Upgrade it.",
    )
    return manifest


def read_corpus(folder: Path, expected: Tokenizer | None = None) -> Corpus:
    manifest, tokenizer = read_manifest(folder), Tokenizer.load(folder)
    require(
        tokenizer.fingerprint == manifest.get("tokenizer_fingerprint"),
        f"{folder / 'tokenizer.json'} is not the tokenizer that this corpus was prepared with. Put the original back.",
    )
    require(
        expected is None or expected.fingerprint == tokenizer.fingerprint,
        f"{folder} was prepared with another tokenizer, so its ids mean something else. "
        "Use its raw text, or prepare that again with --tokenizer=FOLDER, the folder of the model or corpus to match.",
    )
    sources = {}
    try:
        for name, source in manifest["sources"].items():
            splits = {
                split: _read_split(split_path(folder, name, split), sizes, tokenizer.vocab_size)
                for split, sizes in source["splits"].items()
            }
            sources[name] = Source(splits, fingerprint=source["fingerprint"], report=source.get("report", {}))
        return Corpus(sources, tokenizer, manifest["fingerprint"])
    except UserError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from error


def _read_split(path: Path, sizes: dict[str, int], vocab_size: int) -> Split:
    stream = np.load(path, mmap_mode="r")
    if stream.dtype.kind != "u" or stream.ndim != 1 or len(stream) - sizes["tokens"] not in (0, 1):
        raise ValueError(f"{path.name} does not hold {sizes['tokens']:,} unsigned ids")
    split = Split(stream, sizes["tokens"], sizes["bytes"], sizes["documents"], vocab_size, str(path))
    if count := sizes.get("inner_ends"):
        split = replace(split, inner_ends=np.load(inner_ends_path(path), mmap_mode="r").reshape(count))
    if len(stream) <= CHECKED_AT_LOAD:
        split.checked(stream)
    return split


_MANIFEST_START = re.compile(rb'\{\s*"format_version"')
_PREPARE_AGAIN = "Delete the corpus's folder, and copy or prepare it again."


def _damaged(folder: Path, error: Exception) -> UserError:
    return UserError(f"The corpus in {folder} is damaged ({type(error).__name__}: {error}). {_PREPARE_AGAIN}")
