"""The tokenizer that `data.tokenizer` names: learned from the corpus, read from a file, or fetched from the hub."""

import difflib
import heapq
import os
import random
import re
from collections.abc import Iterable, Iterator

from etils import epath

from lm_core.data.config import LEARNED_TOKENIZERS, DataConfig
from lm_core.data.encode import pieces
from lm_core.data.splits import Splitter
from lm_core.data.store import SPLITS
from lm_core.data.tokenizer import Tokenizer, byte_pair_tokenizer, character_tokenizer, word_tokenizer
from lm_core.data.tokenizer_files import FILES
from lm_core.errors import UserError, require, suggest

_LONG_WORD = re.compile(r"(\S{256})")
"""The trainer's time grows with the square of a word's length."""


def fixed_tokenizer(name: str) -> Tokenizer | None:
    """None for those that depend on the corpus."""
    if name in LEARNED_TOKENIZERS:
        return byte_pair_tokenizer([], 257) if name == "byte" else None
    path = epath.Path(os.path.expanduser(name))
    if path.exists():
        return Tokenizer.load(path) if path.is_dir() else Tokenizer.load(path.parent, path.name)
    is_slip = difflib.get_close_matches(name.lower(), LEARNED_TOKENIZERS, cutoff=0.85)
    require(not is_slip, f"There is no tokenizer {name!r}. {suggest(name.lower(), LEARNED_TOKENIZERS)}")
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix != ".json"
    require(is_hub_id, f"There is no tokenizer at {name}. Check the path.")
    return Tokenizer.load(_download(name))


def _download(repository: str) -> str:
    import huggingface_hub

    try:
        return str(huggingface_hub.snapshot_download(repository, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        raise UserError(
            f"The tokenizer {repository!r} is no file, and the hub did not give it: {str(error).splitlines()[0]}\n"
            f"{suggest(repository, LEARNED_TOKENIZERS)} For a private or gated model, run `hf auth login`."
        ) from error


def learn_tokenizer(splitter: Splitter, config: DataConfig) -> Tokenizer:
    """Words and merges come from the training split alone. Characters come from all, so that all can be scored."""
    sources = [splitter.passages(name) for name in splitter.sources]
    if config.tokenizer == "char":
        characters: set[str] = set()
        for source in sources:
            for _, passage in source:
                characters.update(passage.text)
        return character_tokenizer(characters)
    counted = SPLITS if splitter.is_bengio else ("train",)  # That paper counts words over the whole corpus.
    training = [(piece.text for piece in pieces(source) if piece.split in counted) for source in sources]
    if config.tokenizer == "word":
        return word_tokenizer((text for texts in training for text in texts), config.min_count)
    budget = config.bpe_bytes // len(sources)
    return byte_pair_tokenizer([text for texts in training for text in _sample(texts, budget)], config.vocab_size)


def _sample(texts: Iterable[str], budget: int) -> Iterator[str]:
    """A seeded, even sample of at most about `budget` bytes: the texts that drew the lowest numbers."""
    kept: list[tuple[float, int, str]] = []
    size, draws = 0, random.Random(0)
    for text in texts:
        cost = _cost(text)
        heapq.heappush(kept, (-draws.random(), cost, text))
        size += cost
        while size > budget and len(kept) > 1:
            size -= heapq.heappop(kept)[1]
    return (part for _, _, text in kept for part in _LONG_WORD.split(text))


def _cost(text: str) -> int:
    """The trainer holds each distinct word. Without spaces, as in Chinese or DNA, nearly every word is distinct."""
    size = len(text.encode())
    is_unspaced = size > 32 * (1 + text.count(" "))
    return 16 + size * (5 if is_unspaced else 1)
