"""Opening a corpus. Raw text is prepared on first use, and cached by its content."""

import contextlib
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from lm_core.data.buckets import stored_manifest, upload
from lm_core.data.config import UNNAMED, DataConfig
from lm_core.data.encode import encode
from lm_core.data.files import find_files, localise
from lm_core.data.meter import Meter, OnProgress
from lm_core.data.readers import BLOCK, read
from lm_core.data.recipe import Recipe, require_text
from lm_core.data.store import (
    MANIFEST,
    Corpus,
    Split,
    SplitWriter,
    combined_fingerprint,
    is_prepared,
    read_corpus,
    read_manifest,
)
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError, require
from lm_core.storage.cache import build_once, is_filled
from lm_core.storage.paths import cache_folder, is_bucket


def open_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus that `config` describes; in the ids of `tokenizer` if one is given."""
    meter, sources = Meter(), config.sources()
    folders = {name: folder for name, source in sources.items() if (folder := _prepared_folder(source, meter))}
    if not folders:
        corpus = read_corpus(Recipe(sources, config, tokenizer, meter).cached())
    elif not config.is_mixture:
        corpus = _read_as(folders[UNNAMED], tokenizer)
    else:
        corpus = _mix_prepared(folders, config, tokenizer, meter)
    weights = config.weights or (1.0,) * len(corpus.sources)
    require(
        len(weights) == len(corpus.sources),
        f"data.weights has {len(weights)} numbers. Give one for each source: {', '.join(corpus.sources)}.",
    )
    weighted = zip(corpus.sources.items(), weights, strict=True)
    return dataclasses.replace(corpus, sources={name: dataclasses.replace(s, weight=w) for (name, s), w in weighted})


def prepare_corpus(config: DataConfig, out: str | None = None, on_progress: OnProgress | None = None) -> Corpus:
    """Prepares raw text in `out`, or else in the cache. It never writes over anything."""
    meter = Meter(on_progress)
    other = f"{out} already holds something other than this corpus. Delete it, or choose another --out."
    if out and is_bucket(out):
        manifest = stored_manifest(out)
        recipe = Recipe(config.sources(), config, None, meter)
        require(manifest is None or json.dumps(recipe.key).encode() in manifest, other)
        if manifest is None:
            upload(recipe.cached(), out, meter)
        return read_corpus(recipe.cached())
    if not out:
        return read_corpus(Recipe(config.sources(), config, None, meter).cached())

    require("://" not in out, f"Cannot write to {out}. --out takes a folder on this machine or on gs://.")
    folder = Path(out).expanduser().resolve()
    require(is_prepared(folder) or not (folder.is_file() or is_filled(folder)), other)
    require(
        is_prepared(folder) or not (os.path.ismount(folder) or folder == Path.cwd()),
        f"The finished corpus cannot take the place of {folder}. Choose a new folder inside it as --out.",
    )
    recipe = Recipe(config.sources(), config, None, meter)
    require(read_manifest(build_once(folder, recipe.write)).get("recipe") == recipe.key, other)
    return read_corpus(folder)


def open_unsplit(config: DataConfig, tokenizer: Tokenizer) -> Split:
    """All of `config.path` as one split, for scoring. Its ids lie in a file that goes when the split does."""
    meter, scratch = Meter(), cache_folder("corpora")
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        writer = SplitWriter(file, tokenizer.vocab_size)
        for source in config.sources().values():
            if folder := _prepared_folder(source, meter):
                _copy(_read_as(folder, tokenizer), writer)
                continue
            files = find_files([localise(path, meter) for path in source.paths], source)
            require_text(files, ", ".join(source.paths))
            meter.start("Tokenizing", sum(each.size for each in files))
            encode((("all", passage) for each in files for passage in read(each, meter)), tokenizer, {"all": writer})
        sizes = writer.finish()
        require(sizes["tokens"], f"The tokenizer finds no tokens in {', '.join(config.paths)}. Give it other text.")
        stream = np.memmap(file, writer.dtype, "r", writer.offset)
        return Split(stream, sizes["tokens"], sizes["bytes"], sizes["documents"])


def find_cached(fingerprint: str) -> Corpus | None:
    """The corpus that a run was trained on, if the cache still has it."""
    for name in ("corpora", "downloads"):
        for manifest in cache_folder(name).glob(f"[!.]*/{MANIFEST}"):
            with contextlib.suppress(UserError):
                if is_prepared(manifest.parent) and read_manifest(manifest.parent).get("fingerprint") == fingerprint:
                    return read_corpus(manifest.parent)
    return None


def _prepared_folder(source: DataConfig, meter: Meter) -> Path | None:
    if len(source.paths) > 1 or not is_prepared(folder := localise(source.paths[0], meter)):
        return None
    require(
        not source.validation_path and not source.test_path,
        f"{source.paths[0]} is prepared, so its splits are fixed. Give the held-out files to `octavo prepare`.",
    )
    return Path(folder)


def _read_as(folder: Path, tokenizer: Tokenizer | None) -> Corpus:
    corpus = read_corpus(folder)
    require(
        tokenizer is None or tokenizer.fingerprint == corpus.tokenizer.fingerprint,
        f"{folder} was prepared with another tokenizer, so its ids mean something else. "
        "Use its raw text, or prepare that again with --tokenizer=FOLDER, the folder of the model or corpus to match.",
    )
    return corpus


def _mix_prepared(folders: dict[str, Path], config: DataConfig, tokenizer: Tokenizer | None, meter: Meter) -> Corpus:
    """A mixture in which some sources were prepared on their own. The others take their tokenizer."""
    sources, given = {}, config.sources()
    for name, folder in folders.items():
        corpus = _read_as(folder, tokenizer)
        require(len(corpus.sources) == 1, f"{folder} is a mixture already, and cannot be a source of another.")
        tokenizer, [sources[name]] = corpus.tokenizer, corpus.sources.values()
    raw = {name: source for name, source in given.items() if name not in folders}
    recipe = Recipe(raw, config, tokenizer, meter) if raw else None
    rules = [read_manifest(folder).get("split_rule") for folder in folders.values()]
    rules += [recipe.split_rule] if recipe else []
    require(
        all(rule and rule == rules[0] for rule in rules),
        f"The sources {', '.join(given)} were not split alike, so a document could train in one and be held out in "
        "another. Use the same fractions and no held-out files, or prepare them together: --input NAME=PATH ...",
    )
    sources |= read_corpus(recipe.cached()).sources if recipe else {}
    fingerprint = combined_fingerprint({name: sources[name].fingerprint for name in given})
    return Corpus({name: sources[name] for name in given}, corpus.tokenizer, fingerprint)


def _copy(corpus: Corpus, writer: SplitWriter) -> None:
    for source in corpus.sources.values():
        for split in source.splits.values():
            for start in range(0, len(split.stream), BLOCK):
                writer.append(split.checked(split.stream[start : start + BLOCK]))
            writer.bytes += split.bytes
            writer.documents += split.documents
            writer.ends_in_running_text = split.tokens < len(split.stream)
