"""Every tokenizer is a Hugging Face `tokenizer.json`, plus what a model's folder says about its tokens.

One text has one encoding: corpora, prompts and tasks all go through `Tokenizer.encode`, and `save` writes files with
which transformers gives the same ids.
"""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self, cast

import tokenizers
from etils import epath
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from lm_core.data.normalizing import Normalizing
from lm_core.data.tokenizer_files import FORMAT, OURS, listed_ids, read_tokenizer
from lm_core.errors import UserError, require
from lm_core.storage.paths import PathLike

END = "<|endoftext|>"
UNKNOWN = "<unk>"


class Unspellable(UserError):
    """Text that a tokenizer would lose without a trace."""

    @classmethod
    def of(cls, unknown: list[str]) -> Self:
        return cls(f"The vocabulary has no {unknown[:20]}. Remove them, or train with data.tokenizer=byte.")


@dataclass(frozen=True, eq=False, repr=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    start: str = END
    end: str = END
    split_special_tokens: bool = True
    """Whether the spelling of a special token is ordinary text, as with transformers' setting of that name."""
    _: KW_ONLY
    settings: dict[str, Any] = field(default_factory=dict)
    """What `tokenizer_config.json` said about special tokens, the chat template and padding."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The `generation_config.json` of the model that it came with."""
    context_length: int | None = None
    """The positions that a run was trained for, if it had a parent. That counts its parent's training too."""
    format: int = FORMAT
    """Format 1 had its own rule for corpora, which its runs need in order to resume on the same tokens."""

    def __post_init__(self) -> None:
        """Turns off the settings that a `tokenizer.json` may have kept from some other job."""
        backend = self.backend
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.split_special_tokens
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        before, after = _added_around(backend)
        if after:  # An end token after a prompt would end the very document that the model should continue.
            tokens = [(backend.id_to_token(id_), id_) for id_ in before]
            template = [*(token for token, _ in tokens), "$A"]
            backend.post_processor = processors.TemplateProcessing(template, special_tokens=tokens)

    @functools.cached_property
    def start_id(self) -> int:
        return cast(int, self.backend.token_to_id(self.start))

    @functools.cached_property
    def end_id(self) -> int:
        return cast(int, self.backend.token_to_id(self.end))

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """The token for text that is outside the vocabulary; None if no text can get it."""
        model = self.backend.model
        unigram = json.loads(self.backend.to_str())["model"] if isinstance(model, models.Unigram) else {}
        falls_back = unigram.get("byte_fallback") or getattr(model, "byte_fallback", False)
        if falls_back and all(model.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256)):
            return None
        if unigram:
            return unigram["unk_id"]
        return model.token_to_id(model.unk_token) if model.unk_token else None

    @functools.cached_property
    def stripping_ids(self) -> list[int]:
        """The added tokens that swallow the white space beside them."""
        added = self.backend.get_added_tokens_decoder().items()
        matched = ((id_, token) for id_, token in added if not (token.special and self.split_special_tokens))
        return [id_ for id_, token in matched if token.lstrip or token.rstrip]

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1  # Ids may have gaps.

    @functools.cached_property
    def normalizing(self) -> Normalizing:
        return Normalizing(self.backend)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """What ends a run's sample: its parent's end tokens, and the one that ends its own documents."""
        return tuple(dict.fromkeys([*listed_ids(self.generation.get("eos_token_id")), self.end_id]))

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Token ids with no start or end token added. Raises `Unspellable` rather than lose a character."""
        try:
            if len(texts) == 1:  # A batch would wait its turn in the library's threads.
                encodings = [self._strict_backend.encode(texts[0], add_special_tokens=False)]
            else:
                encodings = self._strict_backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception:  # The library raises nothing narrower.
            if unknown := next(filter(None, map(self.unknown_characters, texts)), None):
                raise Unspellable.of(unknown) from None
            raise
        if not self.normalizing.keeps_text and (deleted := self.normalizing.deleted("".join(texts))):
            raise Unspellable.of(deleted)
        return [encoding.ids for encoding in encodings]

    def encode_prompt(self, text: str) -> list[int]:
        """As `AutoTokenizer` encodes it, but never with two start tokens; the start token if that leaves nothing."""
        return _after(_added_around(self.backend)[0], *self.encode([text])) or [self.start_id]

    def encode_document(self, text: str) -> list[int]:
        """One start token and the text, as the model sees a document in training."""
        return _after([self.start_id], *self.encode([text]))

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), skip_special_tokens: bool = True) -> str:
        """The text that `ids` add to the ids `after`. Without those, many tokenizers drop a leading space."""
        decode = functools.partial(self.backend.decode, skip_special_tokens=skip_special_tokens)
        before, whole = decode(after), decode([*after, *ids])
        return whole[len(before) :] if whole.startswith(before) else decode(ids)

    def unknown_characters(self, text: str) -> list[str]:
        """Those that would leave no token, not even the unknown one, in the order that they come."""
        if self._has_tokens(text):
            return self.normalizing.deleted(text)
        # Some vocabularies have whole words, or have a character only at the start or the end of a word.
        characters = text if isinstance(self.backend.model, models.BPE | models.Unigram) else ""
        found = ([p for p in dict.fromkeys(parts) if not self._has_tokens(p)] for parts in (characters, text.split()))
        return next(filter(None, found), [text[:40]])

    def _has_tokens(self, text: str) -> bool:
        try:
            self._strict_backend.encode(text, add_special_tokens=False)
        except Exception:
            return False
        return True

    @functools.cached_property
    def _strict_backend(self) -> tokenizers.Tokenizer:
        """BPE with no unknown token skips what it lacks. Given one that does not exist, it raises as the others do."""
        if not isinstance(self.backend.model, models.BPE) or self.backend.model.unk_token is not None:
            return self.backend
        strict = tokenizers.Tokenizer.from_str(self.backend.to_str())
        strict.encode_special_tokens, strict.model.unk_token = self.split_special_tokens, "<no such token>"
        return strict

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        vocabulary = sorted(self.backend.get_vocab().items())
        return hashlib.sha256(json.dumps([vocabulary, self.start_id, self.end_id]).encode()).hexdigest()

    def upgraded(self) -> Self:
        """For any text but the corpus that it was stored with."""
        return self if self.format == FORMAT else replace(self, format=FORMAT)

    def files(self, **more: Any) -> dict[str, str]:
        """The two files that `AutoTokenizer` loads, by name. Tokenizers with equal files can share a corpus."""
        ours = {"format": self.format, "bos_token": self.start, "generation": self.generation, **more}
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.start,
            **self.settings,
            "eos_token": self.end,
            "split_special_tokens": self.split_special_tokens,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],  # transformers 4 would add token_type_ids.
            OURS: {name: value for name, value in ours.items() if value},
        }
        config = json.dumps(settings, indent=2, sort_keys=True)
        return {"tokenizer.json": self.backend.to_str(), "tokenizer_config.json": config}

    def save(self, folder: PathLike) -> None:
        for name, text in self.files(context_length=self.context_length).items():
            epath.Path(folder, name).write_bytes(text.encode())

    @classmethod
    def load(cls, folder: PathLike, name: str = "tokenizer.json") -> Self:
        """From a run, a prepared corpus or any Hugging Face folder. With no start token, the end token serves."""
        return cls(**read_tokenizer(epath.Path(folder, name)))


def _added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and after it."""
    probe = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
    probe.post_processor = backend.post_processor
    encoding = probe.encode("a")
    place = encoding.special_tokens_mask.index(0)
    return encoding.ids[:place], encoding.ids[place + 1 :]


def _after(start: list[int], ids: list[int]) -> list[int]:
    return ids if ids[:1] == start[:1] else start + ids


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
