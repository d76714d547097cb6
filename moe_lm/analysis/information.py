"""Syntax or topic? Mutual information, in bits, between a token's first expert and the token or its domain.

Estimates from counts are too high: a token seen once seems to decide its expert. So each comes with the same estimate
after a shuffle that breaks the link in question and no other.
"""

import numpy as np
from jaxtyping import Bool, Int, Integer

SHUFFLES = 10
PLACEBOS = 4

Labels = Integer[np.ndarray, " tokens"]
Estimate = dict[str, float]


def entropy(labels: Labels) -> float:
    counts = np.unique(labels, return_counts=True)[1]
    return float(np.sum(counts / len(labels) * np.log2(len(labels) / counts)))


def pair(first: Labels, second: Labels) -> Labels:
    """One label for each combination."""
    return first.astype(np.int64) * (int(second.max()) + 1) + second


def shuffle_within(groups: Labels, rng: np.random.Generator) -> Int[np.ndarray, " tokens"]:
    """A random permutation that moves nothing out of its group."""
    mixed, permutation = rng.permutation(len(groups)), np.empty(len(groups), np.int32)
    permutation[np.argsort(groups, kind="stable")] = mixed[np.argsort(groups[mixed], kind="stable")]
    return permutation


class Information:
    """I(expert; about | given), for any layer's experts."""

    def __init__(self, about: Labels, given: Labels | None = None, shuffles: int = SHUFFLES) -> None:
        self.given = np.zeros(len(about), np.uint8) if given is None else given
        self.both = pair(self.given, about)
        self.given_entropy = entropy(self.given)
        self.uncertainty = _tidy(entropy(self.both) - self.given_entropy)
        """H(about | given): what is left to tell."""
        # A shuffle across groups would also break the link with `given`, and overstate the bias.
        rng = np.random.default_rng(0)
        self.shuffles = [shuffle_within(self.given, rng) for _ in range(shuffles if self.uncertainty else 0)]

    def __call__(self, experts: Labels) -> Estimate:
        if not self.uncertainty:  # As with a single domain.
            return dict.fromkeys(("bits", "shuffled", "shuffled_std", "excess", "ceiling"), 0.0)
        # I(E; A | G) = H(A | G) + H(E, G) - H(E, A, G), and the shuffles change only the last term.
        with_given = entropy(pair(self.given, experts))
        bits, *shuffled = (
            _tidy(self.uncertainty + with_given - entropy(pair(self.both, experts[order])))
            for order in (np.arange(len(experts)), *self.shuffles)
        )
        return {
            "bits": bits,
            "shuffled": float(np.mean(shuffled)),
            "shuffled_std": float(np.std(shuffled, ddof=1)),
            "excess": bits - float(np.mean(shuffled)),
            "ceiling": min(self.uncertainty, _tidy(with_given - self.given_entropy)),
        }


class Placebo:
    """The excess of I(expert; domain | token) when domains are dealt out at random, a passage at a time.

    A shuffle takes tokens as independent. A router that stays with one expert through a passage, whatever its domain,
    beats that baseline by luck when passages are few. This measures the luck.
    """

    def __init__(self, domains: Labels, tokens: Labels, follows: Bool[np.ndarray, " tokens"]) -> None:
        passages, rng = np.cumsum(~follows), np.random.default_rng(0)
        dealt = (rng.choice(domains, passages[-1] + 1)[passages] for _ in range(PLACEBOS))
        self.questions = [Information(fake, given=tokens, shuffles=2) for fake in dealt]

    def __call__(self, experts: Labels) -> float:
        return float(np.mean([information(experts)["excess"] for information in self.questions]))


def _tidy(bits: float) -> float:
    """A difference of entropies that should be 0 is so exactly."""
    return abs(round(bits, 12))
