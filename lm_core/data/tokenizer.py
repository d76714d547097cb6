"""Every tokenizer is a Hugging Face `tokenizer.json`, plus the tokens that start and end a document."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import tokenizers
from etils import epath
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from lm_core.errors import require

END = "<|endoftext|>"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, start: str = END, end: str = END) -> None:
        # In users' text, the spelling of a special token is ordinary text. This setting is not saved.
        backend.encode_special_tokens = True
        self.backend = backend
        vocabulary: dict[str, int] = backend.get_vocab()
        self.start_id, self.end_id = vocabulary[start], vocabulary[end]
        self.vocab_size: int = backend.get_vocab_size()

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Token ids with no start or end token."""
        for text in texts:
            self._require_known(text)
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_prompt(self, text: str) -> list[int]:
        """As `AutoTokenizer` encodes it; the start token if that leaves nothing."""
        self._require_known(text)
        return self.backend.encode(text).ids or [self.start_id]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids)

    def _require_known(self, text: str) -> None:
        """A character tokenizer would drop unknown characters silently."""
        if isinstance(self.backend.decoder, decoders.Fuse):
            unknown = sorted(char for char in set(text) if self.backend.token_to_id(char) is None)
            require(
                not unknown, f"The vocabulary has no {unknown[:20]}. Remove them, or train with data.tokenizer=byte."
            )

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        vocabulary = sorted(self.backend.get_vocab().items())
        return hashlib.sha256(json.dumps([vocabulary, self.start_id, self.end_id]).encode()).hexdigest()

    def save(self, folder: epath.Path) -> None:
        """Writes the two files that `AutoTokenizer` loads."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.backend.id_to_token(self.start_id),
            "eos_token": self.backend.id_to_token(self.end_id),
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        (folder / "tokenizer.json").write_bytes(self.backend.to_str().encode())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))

    @classmethod
    def load(cls, folder: epath.Path) -> "Tokenizer":
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        backend = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        return cls(backend, settings["bos_token"], settings["eos_token"])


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


def _with_boundaries(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([END])
    # A prompt begins as every training document does.
    backend.post_processor = processors.TemplateProcessing(
        f"{END} $A", special_tokens=[(END, backend.token_to_id(END))]
    )
    return Tokenizer(backend)
