"""What single tokens spell, and how to show them. A token may hold only part of a character."""

import re

from lm_core.data.tokenizer import Tokenizer

# Byte-level vocabularies write a visible byte as its Latin-1 character, and the others as U+0100 and up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def spell(tokenizer: Tokenizer, token: int) -> bytes:
    """The bytes that a token adds in the middle of a text."""
    # Decoders strip the space that begins a text, so read the second of two copies.
    once, twice = (tokenizer.backend.decode([token] * copies, skip_special_tokens=False) for copies in (1, 2))
    if "\ufffd" in once:
        entry = tokenizer.backend.id_to_token(token) or ""
        if fallback := re.fullmatch("<0x(..)>", entry):
            return bytes.fromhex(fallback[1])
        if set(entry) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[char] for char in entry)
    return twice[len(once) :].encode()


def label(tokenizer: Tokenizer, token: int) -> str:
    r"""A token with nothing invisible: a space is ␣, a newline \n, and part of a character \xd0."""
    text = spell(tokenizer, token).decode(errors="backslashreplace")
    if text == f" {tokenizer.backend.id_to_token(token)}":  # In a vocabulary of words, spaces belong to no token.
        text = text[1:]
    return "".join(char if char.isprintable() else escape(char) for char in text).replace(" ", "␣")


def escape(char: str) -> str:
    return char.encode("unicode_escape").decode()
