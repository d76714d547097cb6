"""The token store: a prepared corpus on disk, read through memory maps."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from etils import epath
from jaxtyping import Integer

from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import require

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Split:
    stream: Integer[np.ndarray, " ids"]
    """Every document, each followed by the end token. Read as a ring, so the first one follows an end token too."""
    tokens: int
    """How many are scored: all but the last end token of running text."""
    bytes: int
    """Size of the text in UTF-8."""
    documents: int


@dataclass(frozen=True)
class Source:
    splits: dict[str, Split]
    weight: float = 1.0


@dataclass(frozen=True)
class Corpus:
    sources: dict[str, Source]
    """By name, in the order of their domain ids. A corpus that is no mixture has one."""
    tokenizer: Tokenizer
    fingerprint: str
    """A hash of the tokens and of what they mean."""


def encode_split(texts: list[str], is_running_text: bool, tokenizer: Tokenizer) -> Split:
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32
    stream = np.fromiter((token for ids in tokenizer.encode(texts) for token in (*ids, tokenizer.end_id)), dtype)
    return Split(stream, len(stream) - is_running_text, sum(len(text.encode()) for text in texts), len(texts))


def write_corpus(folder: Path, splits: dict[str, Split], tokenizer: Tokenizer) -> None:
    digest = hashlib.sha256(tokenizer.fingerprint.encode())
    for name, split in splits.items():
        np.save(folder / f"{name}.npy", split.stream)
        digest.update(hashlib.sha256(split.stream.data).digest())
    tokenizer.save(epath.Path(folder))
    sizes = {name: {"tokens": s.tokens, "bytes": s.bytes, "documents": s.documents} for name, s in splits.items()}
    manifest = {"format_version": FORMAT_VERSION, "fingerprint": digest.hexdigest(), "splits": sizes}
    (folder / "corpus.json").write_text(json.dumps(manifest, indent=2))


def read_corpus(folder: Path) -> Corpus:
    manifest = json.loads((folder / "corpus.json").read_bytes())
    tokenizer = Tokenizer.load(epath.Path(folder))
    splits = {
        name: Split(np.load(folder / f"{name}.npy", mmap_mode="r"), **sizes)
        for name, sizes in manifest["splits"].items()
    }
    for name, split in splits.items():
        require(split.stream.max() < tokenizer.vocab_size, f"{folder}: {name} holds ids outside the vocabulary.")
    return Corpus({"corpus": Source(splits)}, tokenizer, manifest["fingerprint"])
