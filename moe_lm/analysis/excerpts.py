"""A stretch of text with its routes, cut into pieces that a page can colour."""

import codecs
from typing import Any

from lm_core.data.spelling import escape, label, spell
from lm_core.data.tokenizer import Tokenizer
from moe_lm.analysis.routes import Routes

SHOWN_CHOICES = 8

_SHOWN_AS = {code: escape(chr(code)) for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def excerpt(routes: Routes, tokenizer: Tokenizer, layers: list[int]) -> list[dict[str, Any]]:
    """A piece is the fewest tokens that spell whole characters. One with no tokens ends a document."""
    pieces: list[dict[str, Any]] = []
    # Only a character that the excerpt's own edge cuts in two can fail to decode.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    text, tokens = "", []
    for token, experts, weights in zip(routes.tokens.tolist(), routes.experts, routes.weights, strict=True):
        if token == tokenizer.end_id:
            pieces += [{"text": "\n", "tokens": []}] if pieces else []
            continue
        text += decoder.decode(spell(tokenizer, token))
        tokens.append(
            {
                "label": label(tokenizer, token),
                "experts": experts[layers, :SHOWN_CHOICES].tolist(),
                "weights": weights[layers, :SHOWN_CHOICES].astype(float).round(2).tolist(),
            }
        )
        if not decoder.getstate()[0]:
            pieces += [{"text": text.translate(_SHOWN_AS), "tokens": tokens}] if text else []
            text, tokens = "", []
    return pieces
