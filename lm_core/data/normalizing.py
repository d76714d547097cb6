"""What a tokenizer does to text before its vocabulary sees it: its normalizer and its pre-tokenizer."""

import functools
import json
import unicodedata
from typing import Any

import tokenizers
from tokenizers import models

_HARMLESS = {"NFC", "NFD", "Prepend", "ByteLevel", "Metaspace", "Digits", "FixedLength"}


class Normalizing:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._steps = tokenizers.Tokenizer(models.BPE())  # Without the vocabulary, the JSON is small.
        self._steps.normalizer, self._steps.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        steps = json.loads(self._steps.to_str())
        self.keeps_text = _keeps_text(steps["normalizer"]) and _keeps_text(steps["pre_tokenizer"])
        self._is_deleted = functools.cache(self._deletes)

    @property
    def folds_case(self) -> bool:
        return self._apply("A") == self._apply("a")

    def deleted(self, text: str) -> list[str]:
        """The visible characters that it removes. White space, control codes and accents are not counted."""
        return [] if self.keeps_text else sorted(filter(self._is_deleted, set(text)), key=text.index)

    def _deletes(self, char: str) -> bool:
        # Letters, numbers, punctuation and symbols. U+FFFD only stands for text that was lost before.
        is_visible = unicodedata.category(char)[0] in "LNPS" and char != "\N{REPLACEMENT CHARACTER}"
        return is_visible and self._apply(f"a{char}a") in (self._apply("aa"), self._apply("a a"))

    def _apply(self, text: str) -> str:
        normalizer, pre_tokenizer = self._steps.normalizer, self._steps.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return "".join(word for word, _ in pre_tokenizer.pre_tokenize_str(text)) if pre_tokenizer else text


def _keeps_text(step: dict[str, Any] | None) -> bool:
    match step:
        case None | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return True
        case {"normalizers": steps} | {"pretokenizers": steps}:
            return all(map(_keeps_text, steps))
        case {"type": "Split" | "Punctuation", "behavior": behavior}:
            return behavior != "Removed"
    return step["type"] in _HARMLESS
