"""The baseline that the MLP was built to beat: an interpolated, modified Kneser-Ney n-gram (Chen and Goodman, 1998).

    P(w | h) = (count(h, w) - discount) / count(h) + (all that was discounted after h) / count(h) * P(w | shorter h)

The longest histories count occurrences. Shorter ones count how many different longer ones lead to the same word.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lm_core.errors import require

Keys = Int[np.ndarray, " n"]


class _Order(NamedTuple):
    histories: Keys
    """Sorted keys of (the shorter history's number, the oldest token). A history's number is its index here."""
    ngrams: Keys
    """Sorted keys of (history's number, word)."""
    probability: Float[np.ndarray, " ngrams"]
    backoff: Float[np.ndarray, " histories"]


class KneserNey:
    def __init__(self, stream: Int[np.ndarray, " ids"], order: int, vocab_size: int, end_id: int) -> None:
        """Counts a stream of documents that each end in `end_id`."""
        require(order > 0, f"An n-gram's order must be at least 1, not {order}.")
        self.order, self.vocab_size, self.end_id = order, vocab_size, end_id
        words = np.asarray(stream, np.int64)
        history, levels = np.zeros_like(words), []
        for token in self._history_tokens(words):
            histories, history = np.unique(history * vocab_size + token, return_inverse=True)
            levels.append((histories, history * vocab_size + words))

        self._orders: list[_Order] = []
        counted = np.arange(len(words))
        for histories, keys in reversed(levels):
            ngrams, first, counts = np.unique(keys[counted], return_index=True, return_counts=True)
            counted = counted[first]  # One position per n-gram, so the next order gets continuation counts.
            context, discount = ngrams // vocab_size, _discounts(counts)[np.minimum(counts, 3) - 1]
            total = np.bincount(context, counts)
            probability, backoff = (counts - discount) / total[context], np.bincount(context, discount) / total
            self._orders.insert(0, _Order(histories, ngrams, probability, backoff))

    @property
    def parameters(self) -> int:
        """A probability for each n-gram that was seen, and a back-off weight for each history."""
        return sum(len(order.ngrams) + len(order.histories) for order in self._orders)

    def losses(self, stream: Int[np.ndarray, " ids"]) -> Float[np.ndarray, " ids"]:
        """Each token's negative log-probability."""
        words = np.asarray(stream, np.int64)
        history, probability = np.zeros_like(words), np.full(len(words), 1 / self.vocab_size)
        for order, token in zip(self._orders, self._history_tokens(words), strict=True):
            history = _find(order.histories, history * self.vocab_size + token)
            ngram = _find(order.ngrams, history * self.vocab_size + words)
            seen = np.where(ngram >= 0, order.probability[ngram], 0)
            probability = np.where(history >= 0, seen + order.backoff[history] * probability, probability)
        return -np.log(probability)

    def _history_tokens(self, words: Keys) -> list[Keys]:
        """Nothing, then the token 1 back, 2 back, and so on. Before a document's start it is the end token."""
        tokens, has_ended = [np.zeros_like(words)], np.zeros(len(words), bool)
        for distance in range(1, self.order):
            earlier = np.roll(words, distance)
            has_ended |= earlier == self.end_id
            tokens.append(np.where(has_ended, self.end_id, earlier))
        return tokens


def _find(table: Keys, keys: Keys) -> Keys:
    """Each key's index, or -1. Keys built on a -1 are negative, so they are never found either."""
    index = np.minimum(np.searchsorted(table, keys), len(table) - 1)
    return np.where(table[index] == keys, index, -1)


def _discounts(counts: Keys) -> Float[np.ndarray, " 3"]:
    """The discounts for counts of 1, 2, and 3 or more, estimated from `n`: how many n-grams have each count."""
    n, count = np.bincount(counts, minlength=5)[1:5], np.arange(1, 4)
    if n.all():
        estimate = count - (count + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:-1]
        if (estimate > 0).all():
            return estimate
    return count / 2  # Too few rare n-grams to estimate from, as with single characters.
