"""Prepared corpora that are yet to be searched for leaks: those of format 1, and those mixed with other sources."""

import dataclasses
from pathlib import Path

import numpy as np

from lm_core.data.config import DataConfig
from lm_core.data.files import File
from lm_core.data.leaks import Passages
from lm_core.data.readers import SEPARATED, Passage
from lm_core.data.recipe import KEPT_BY_SETTING, Recipe, require_text_left, searching, write_source
from lm_core.data.store import (
    INNER_END,
    SPLITS,
    Corpus,
    Source,
    combined_fingerprint,
    read_corpus,
    read_manifest,
    write_manifest,
)
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import require
from lm_core.storage.cache import cached, hash_of
from lm_core.storage.meter import Meter

DECODED = 1 << 16
"""Ids that are turned back into text at once."""
CONTEXT = 8
"""Ids that a decoder sees before them. A character's bytes are fewer."""


def mix_prepared(folders: dict[str, Path], config: DataConfig, tokenizer: Tokenizer | None, meter: Meter) -> Corpus:
    """The sources that are raw text take the tokenizer of those in `folders`."""
    sources, given = {}, config.sources()
    for name, folder in folders.items():
        corpus = read_corpus(folder, tokenizer)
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
    sources |= recipe.open().sources if recipe else {}
    sources = {name: sources[name] for name in given}
    fingerprint = combined_fingerprint({name: source.fingerprint for name, source in sources.items()})
    return kept_apart(Corpus(sources, corpus.tokenizer, fingerprint), config, meter)


def kept_apart(corpus: Corpus, config: DataConfig, meter: Meter) -> Corpus:
    """With held-out splits from the cache in place of those that share text with any source's training split."""
    if config.revision == 1:
        return corpus
    sources, tokenizer, keep = corpus.sources, corpus.tokenizer, config.keep_leaks

    def write(folder: Path) -> None:
        size = sum(split.bytes for source in sources.values() for split in source.splits.values())
        meter.start("Searching for leaks", size)
        whole = {name: _decoded(source, SPLITS, tokenizer, meter) for name, source in sources.items()}
        with searching(whole, size, folder) as leaks:
            entries = {}
            for name, source in sources.items():
                held_out = _decoded(source, SPLITS[1:], tokenizer, meter)
                entries[name] = write_source(
                    folder, name, held_out, tokenizer, leaks, KEPT_BY_SETTING if keep else None
                )
                require_text_left(entries[name]["report"], name)
        write_manifest(folder, entries, tokenizer, key, None)

    key = hash_of(["kept apart", [(name, source.fingerprint) for name, source in sources.items()], keep])
    result = {}
    for name, searched in read_corpus(cached("mixtures", key, write)).sources.items():
        source, found = sources[name], searched.report["leaks"]
        if cut := {split for split, leak in found.items() if leak["bytes"] and not keep}:
            splits = {split: (searched if split in cut else source).splits.get(split) for split in source.splits}
            fingerprint = hash_of([source.fingerprint, searched.fingerprint])
            source = Source({split: each for split, each in splits.items() if each}, 1.0, fingerprint, source.report)
        for split, earlier in source.report.get("leaks", {}).items():
            if split in found and not source.report["leaks_kept_by"] and not keep:  # What its own search cut.
                share = earlier["share"] + (1 - earlier["share"]) * found[split]["share"]
                found[split] |= {"bytes": earlier["bytes"] + found[split]["bytes"], "share": share}
        result[name] = dataclasses.replace(source, report=source.report | searched.report)
    return Corpus(result, tokenizer, combined_fingerprint({name: each.fingerprint for name, each in result.items()}))


def _decoded(source: Source, splits: tuple[str, ...], tokenizer: Tokenizer, meter: Meter) -> Passages:
    """A source's ids as text again."""
    for name in filter(source.splits.__contains__, splits):
        split, start = source.splits[name], 0
        file = File(split.path, 0, "text" if split.tokens < len(split.stream) else SEPARATED)
        before: list[int] = []
        while start < len(split.stream):
            ids = split.read(np.arange(start, min(start + DECODED, len(split.stream))))
            for part in np.split(ids, np.flatnonzero(ids[:-1] == tokenizer.end_id) + 1):
                is_last = bool(part[-1] == tokenizer.end_id)
                tokens = np.where(part == INNER_END, tokenizer.end_id, part)[: len(part) - is_last].tolist()
                for _ in range(0 if is_last else min(CONTEXT, len(tokens) - 1)):
                    if tokenizer.decode(tokens[-CONTEXT:]).endswith("\ufffd"):  # It stops inside a character.
                        tokens.pop()
                text = tokenizer.decode(tokens, after=before, skip_special_tokens=False)
                meter.advance(len(text))
                yield name, Passage(text, file, 1, is_last)
                start, before = start + len(tokens) + is_last, [] if is_last else tokens[-CONTEXT:]
