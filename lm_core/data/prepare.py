"""Raw text is prepared on first use, and cached by its content."""

import contextlib
import dataclasses
import hashlib
import json
import tempfile
from pathlib import Path

from lm_core.data.config import DataConfig
from lm_core.data.sources import read_documents, split_documents
from lm_core.data.store import FORMAT_VERSION, Corpus, Split, encode_split, read_corpus, write_corpus
from lm_core.data.tokenizer import Tokenizer, byte_pair_tokenizer, character_tokenizer
from lm_core.paths import cache_folder


def open_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus that `config` describes; in the ids of `tokenizer` if one is given."""
    documents = read_documents(config)
    recipe = dataclasses.replace(config, path="-", seq_len=1).to_json()
    key = json.dumps([FORMAT_VERSION, recipe, tokenizer and tokenizer.fingerprint, documents])
    folder = cache_folder("corpora") / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not folder.exists():
        texts = split_documents(documents, config)
        if tokenizer is None and config.tokenizer == "char":
            tokenizer = character_tokenizer("".join(documents.texts))
        elif tokenizer is None:
            tokenizer = byte_pair_tokenizer(texts["train"] if config.tokenizer == "bpe" else [], config.vocab_size)
        splits = {name: encode_split(split, documents.is_running_text, tokenizer) for name, split in texts.items()}
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write_corpus(Path(scratch), splits, tokenizer)
            with contextlib.suppress(OSError):  # Another process got there first.
                Path(scratch).rename(folder)
    return read_corpus(folder)


def open_unsplit(config: DataConfig, tokenizer: Tokenizer) -> Split:
    """All of `config.path` as one split, for scoring."""
    return encode_split(*read_documents(config), tokenizer)
