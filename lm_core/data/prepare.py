"""Opening a corpus. Raw text is prepared on first use, and cached by its content."""

import collections
import contextlib
import dataclasses
import errno
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from lm_core.data.config import UNNAMED, DataConfig
from lm_core.data.encode import encode
from lm_core.data.mixing import kept_apart, mix_prepared
from lm_core.data.readers import BLOCK, read
from lm_core.data.recipe import Recipe, require_text
from lm_core.data.report import say, say_all
from lm_core.data.selection import Selection
from lm_core.data.store import MANIFEST, Corpus, Split, SplitWriter, is_prepared, read_corpus, read_manifest
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError, require
from lm_core.storage.buckets import upload, uploaded
from lm_core.storage.cache import build_once, in_cache, is_filled
from lm_core.storage.meter import Meter, OnProgress
from lm_core.storage.paths import cache_folder, is_bucket
from lm_core.storage.remote import localise


def open_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus that `config` describes; in the ids of `tokenizer` if one is given. Logs what is in it."""
    corpus = _open(config, tokenizer)
    say_all(corpus)
    weights = config.weights or (1.0,) * len(corpus.sources)
    require(
        len(weights) == len(corpus.sources),
        f"data.weights has {len(weights)} numbers. Give one for each source: {', '.join(corpus.sources)}.",
    )
    weighted = zip(corpus.sources.items(), weights, strict=True)
    return dataclasses.replace(corpus, sources={name: dataclasses.replace(s, weight=w) for (name, s), w in weighted})


def gives_corpus(config: DataConfig, tokenizer: Tokenizer, fingerprint: str) -> bool:
    try:
        return _open(config, tokenizer).fingerprint == fingerprint
    except UserError:
        return False


def _open(config: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
    meter, sources = Meter(), config.sources()
    folders = {name: folder for name, source in sources.items() if (folder := _prepared_folder(source, meter))}
    if not folders:
        return Recipe(sources, config, tokenizer, meter).open()
    if config.is_mixture:
        return mix_prepared(folders, config, tokenizer, meter)
    corpus = read_corpus(folders[UNNAMED], tokenizer)
    return corpus if all(corpus.reports.values()) else kept_apart(corpus, config, meter)  # Format 1 has no report.


def prepare_corpus(config: DataConfig, out: str | None = None, on_progress: OnProgress | None = None) -> Corpus:
    """Prepares raw text in `out`, or else in the cache. It never writes over anything."""
    corpus = _prepare(config, out, Meter(on_progress))
    say_all(corpus)
    return corpus


def _prepare(config: DataConfig, out: str | None, meter: Meter) -> Corpus:
    other = f"{out} already holds something other than this corpus. Delete it, or choose another --out."
    if out and is_bucket(out):
        manifest = uploaded(out, MANIFEST)
        recipe = Recipe(config.sources(), config, None, meter)
        require(manifest is None or json.dumps(recipe.key).encode() in manifest, other)
        if manifest is None:
            upload(recipe.cached(), out, MANIFEST, meter)
        return recipe.open()
    if not out:
        return Recipe(config.sources(), config, None, meter).open()

    require("://" not in out, f"Cannot write to {out}. --out takes a folder on this machine or on gs://.")
    folder = Path(out).expanduser().resolve()
    require(is_prepared(folder) or not (folder.is_file() or is_filled(folder)), other)
    require(
        is_prepared(folder) or not (os.path.ismount(folder) or folder == Path.cwd()),
        f"The finished corpus cannot take the place of {folder}. Choose a new folder inside it as --out.",
    )
    recipe = Recipe(config.sources(), config, None, meter)
    try:
        build_once(folder, recipe.write)
    except OSError as error:
        is_full = error.errno in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or choose another --out." if is_full else "Choose another --out."
        raise UserError(f"Cannot write {folder}: {error.strerror or error}. {remedy}") from error
    require(read_manifest(folder).get("recipe") == recipe.key, other)
    return recipe.open(folder)


def open_unsplit(config: DataConfig, tokenizer: Tokenizer) -> Split:
    """All of `config.path` as one split, for scoring. Its ids lie in a file that goes when the split does."""
    return in_cache("corpora", lambda scratch: _write_unsplit(config, tokenizer, scratch))


def _write_unsplit(config: DataConfig, tokenizer: Tokenizer, scratch: Path) -> Split:
    meter = Meter()
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        writer = SplitWriter(file, tokenizer.vocab_size)
        for source in config.sources().values():
            if folder := _prepared_folder(source, meter):
                _copy(read_corpus(folder, tokenizer), writer)
                continue
            selection = Selection(source, meter, split=False)
            files = selection.inputs["train"]
            require_text(files, ", ".join(source.paths))
            meter.start("Tokenizing", sum(each.size for each in files))
            counts: collections.Counter[str] = collections.Counter()
            passages = (("all", passage) for each in files for passage in read(each, meter, counts))
            encode(passages, tokenizer, {"all": writer})
            say({UNNAMED: selection.report() | dict(counts)})
        sizes = writer.finish()
        require(sizes["tokens"], f"The tokenizer finds no tokens in {', '.join(config.paths)}. Give it other text.")
        stream = np.memmap(file, writer.dtype, "r", writer.offset)
        return Split(
            stream, sizes["tokens"], sizes["bytes"], sizes["documents"], inner_ends=np.asarray(writer.inner_ends)
        )


def find_cached(fingerprint: str) -> Corpus | None:
    """The corpus that a run was trained on, if the cache still has it."""
    found = []
    for name in ("corpora", "downloads"):
        for path in cache_folder(name).glob(f"[!.]*/{MANIFEST}"):
            with contextlib.suppress(UserError, OSError):
                if is_prepared(path.parent) and read_manifest(path.parent).get("fingerprint") == fingerprint:
                    found.append(read_corpus(path.parent))
    return max(found, key=lambda corpus: all(corpus.reports.values()), default=None)  # Format 1 has no report.


def _prepared_folder(source: DataConfig, meter: Meter) -> Path | None:
    if len(source.paths) > 1 or not is_prepared(folder := localise(source.paths[0], meter)):
        return None
    require(
        not source.validation_path and not source.test_path,
        f"{source.paths[0]} is prepared, so its splits are fixed. Give the held-out files to `octavo prepare`.",
    )
    return Path(folder)


def _copy(corpus: Corpus, writer: SplitWriter) -> None:
    for source in corpus.sources.values():
        for split in source.splits.values():
            writer.inner_ends.extend(split.inner_ends + writer.length)
            for start in range(0, len(split.stream), BLOCK):
                writer.append(split.checked(split.stream[start : start + BLOCK]))
            writer.bytes += split.bytes
            writer.documents += split.documents
            writer.ends_in_running_text = split.tokens < len(split.stream)
