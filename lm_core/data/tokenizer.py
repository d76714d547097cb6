"""Every tokenizer is a Hugging Face `tokenizer.json`, plus the tokens that start and end a document."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from etils import epath
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from lm_core.errors import UserError, require
from lm_core.storage.paths import PathLike

END = "<|endoftext|>"
UNKNOWN = "<unk>"
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json")
"""Where a Hugging Face folder may name its special tokens, the most trusted first."""
USUAL_ENDS = (END, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")


class Tokenizer:
    def __init__(
        self, backend: tokenizers.Tokenizer, start: str = END, end: str = END, split_special_tokens: bool = True
    ) -> None:
        """Without `split_special_tokens`, a prompt can spell a special token, as chat models need. A corpus cannot."""
        backend.no_truncation()
        backend.no_padding()
        # In users' text, the spelling of a special token is ordinary text. This setting is not saved.
        backend.encode_special_tokens = True
        self.backend, self.split_special_tokens = backend, split_special_tokens
        vocabulary: dict[str, int] = backend.get_vocab()
        self.start_id, self.end_id = vocabulary[start], vocabulary[end]
        self.vocab_size: int = max(vocabulary.values()) + 1  # Ids may have gaps.
        self.is_by_character = isinstance(backend.decoder, decoders.Fuse)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Token ids with no start or end token."""
        self.require_known("".join(texts))
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        end = str(self.backend.id_to_token(self.end_id))
        return [
            self._spell_out(encoding.ids, end) if end in text else encoding.ids
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _spell_out(self, ids: list[int], end: str) -> list[int]:
        """Some vocabularies, such as T5's, also match the end token as an ordinary piece."""
        letters = [id_ for char in end for id_ in self.backend.encode(char, add_special_tokens=False).ids]
        return [spelt for id_ in ids for spelt in (letters if id_ == self.end_id else [id_])]

    def encode_prompt(self, text: str) -> list[int]:
        """As `AutoTokenizer` encodes it; the start token if that leaves nothing."""
        self.require_known(text)
        return self._prompt_backend.encode(text).ids or [self.start_id]

    @functools.cached_property
    def _prompt_backend(self) -> tokenizers.Tokenizer:
        return self.backend if self.split_special_tokens else tokenizers.Tokenizer.from_str(self.backend.to_str())

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to the ids `after`. Without those, many tokenizers drop a leading space."""
        before, whole = self.backend.decode(after), self.backend.decode([*after, *ids])
        return whole[len(before) :] if whole.startswith(before) else self.backend.decode(ids)

    def unknown_characters(self, text: str) -> list[str]:
        """Those that a character tokenizer would drop silently, in the order that they come."""
        if not self.is_by_character:
            return []
        return [char for char in dict.fromkeys(text) if self.backend.token_to_id(char) is None]

    def require_known(self, text: str) -> None:
        unknown = self.unknown_characters(text)
        require(not unknown, f"The vocabulary has no {unknown[:20]}. Remove them, or train with data.tokenizer=byte.")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        vocabulary = sorted(self.backend.get_vocab().items())
        return hashlib.sha256(json.dumps([vocabulary, self.start_id, self.end_id]).encode()).hexdigest()

    def save(self, folder: PathLike) -> None:
        """Writes the two files that `AutoTokenizer` loads."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.backend.id_to_token(self.start_id),
            "eos_token": self.backend.id_to_token(self.end_id),
            "split_special_tokens": self.split_special_tokens,
            "clean_up_tokenization_spaces": False,
        }
        epath.Path(folder, "tokenizer.json").write_bytes(self.backend.to_str().encode())
        epath.Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=2))

    @classmethod
    def load(cls, folder: PathLike, name: str = "tokenizer.json") -> "Tokenizer":
        """From a run, a prepared corpus or any Hugging Face folder. With no start token, the end token serves."""
        path = epath.Path(folder, name)
        require(
            path.exists(),
            f"{folder} has no {name}. If it has another kind of tokenizer, transformers converts it: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER).",
        )
        files = [file for settings in SETTINGS_FILES if (file := path.with_name(settings)).exists()]
        try:
            backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
            settings = [dict(json.loads(file.read_bytes())) for file in files]
        except (ValueError, TypeError) as error:
            raise UserError(f"Cannot read the tokenizer in {path}: {error}. Fetch or copy it again.") from error
        end = _special_token(backend, [*settings, *({"eos_token": usual} for usual in USUAL_ENDS)], "eos")
        if end is None:
            raise UserError(f'{path} has no end token. Name one as "eos_token" in a tokenizer_config.json beside it.')
        if settings and str(settings[0].get("tokenizer_class")).startswith("LlamaTokenizer"):
            _mark_spaces_as_transformers_does(backend, settings[0])
        splits = any(file.get("split_special_tokens") for file in settings)
        return cls(backend, _special_token(backend, settings, "bos") or end, end, splits)


def _mark_spaces_as_transformers_does(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """The files of Llama 2, Mistral and Mixtral put a space before all text. `AutoTokenizer` goes by the settings."""
    if isinstance(backend.model, models.BPE) and backend.token_to_id("▁") is not None:
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _special_token(backend: tokenizers.Tokenizer, settings: list[dict[str, Any]], role: str) -> str | None:
    """The first that is in the vocabulary. Files spell it as a string, an object, an id or a list of ids."""
    for file in settings:
        token = file.get(f"{role}_token") or file.get(f"{role}_token_id")
        if isinstance(token, list):
            token = next(iter(token), None)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, int) and token >= 0:
            token = backend.id_to_token(token)
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            return token
    return None


def character_tokenizer(characters: Iterable[str]) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate([END, *sorted(set(characters))])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.decoder = decoders.Fuse()
    return _with_boundaries(backend)


def byte_pair_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Byte-level BPE. With no texts to learn merges from, it is the 256 bytes and the end token."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    require(vocab_size > len(alphabet), f"data.vocab_size={vocab_size} is less than BPE's 256 bytes and end token.")
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return _with_boundaries(backend)


def word_tokenizer(texts: Iterable[str], min_count: int) -> Tokenizer:
    """Words are what white space separates. The commonest come first, and the end token last."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text.split())
    words = [word for word, count in counts.most_common() if count >= min_count and word not in (UNKNOWN, END)]
    require(words, f"No word occurs {min_count} times in the training split. Lower data.min_count.")
    vocabulary = {word: index for index, word in enumerate([UNKNOWN, *words])}
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _with_boundaries(backend)


def _with_boundaries(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([END])
    # A prompt begins as every training document does.
    backend.post_processor = processors.TemplateProcessing(
        f"{END} $A", special_tokens=[(END, backend.token_to_id(END))]
    )
    return Tokenizer(backend)
