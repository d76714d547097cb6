"""From routes to the report's figures. docs/analysis.md defines each of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Integer

from moe_lm.analysis.information import Information, Labels, Placebo, entropy, pair, shuffle_within
from moe_lm.analysis.routes import Routes

CHARACTERISTIC_TOKENS = 10
MIN_COUNT = 3
"""How often a token must have gone to an expert to be called characteristic of it."""

Choices = Integer[np.ndarray, "tokens k"]


def routing_figures(
    routes: dict[str, Routes],
    num_experts: int | Sequence[int],
    label: Callable[[int], str],
    layers: Sequence[int] | None = None,
) -> dict[str, Any]:
    """The figures of every sparse layer, from each domain's routes.

    `layers` are the model's own numbers for the layers in `routes`. `num_experts` is one number, or one per layer.
    """
    names, parts = list(routes), routes.values()
    tokens, follows = np.concatenate([part.tokens for part in parts]), np.concatenate([part.follows for part in parts])
    domains = np.repeat(np.arange(len(names)), [len(part.tokens) for part in parts])
    questions = {
        "token": Information(tokens),
        "domain": Information(domains),
        "domain_given_token": Information(domains, given=tokens),
    }
    placebo, neighbours = Placebo(domains, tokens, follows), Neighbours(follows, domains, names)
    _, num_layers, top_k = routes[names[0]].experts.shape
    numbers = range(num_layers) if layers is None else layers
    counts = np.broadcast_to(num_experts, num_layers).tolist()

    def layer_figures(index: int, layer: int, num_experts: int) -> dict[str, Any]:
        by_domain = {name: part.experts[:, index] for name, part in routes.items()}
        choices = np.concatenate(list(by_domain.values()))
        first = choices[:, 0].copy()
        widths = {"first_choice": 1, "any_choice": top_k}
        information = {name: question(first) for name, question in questions.items()}
        information["domain_given_token"]["placebo"] = placebo(first)
        return {
            "layer": layer,
            "entropy": entropy(first),
            "load": shares(first[:, None], num_experts),
            "information": information,
            "shares": {
                kind: {name: shares(experts[:, :k], num_experts) for name, experts in by_domain.items()}
                for kind, k in widths.items()
            },
            "repeats": {kind: neighbours.repeats(choices[:, :k], num_experts) for kind, k in widths.items()},
            "characteristic_tokens": characteristic_tokens(tokens, first, num_experts, label),
        }

    return {
        "num_experts": max(counts),
        "top_k": top_k,
        "domain_entropy": questions["domain"].uncertainty,
        "domain_entropy_given_token": questions["domain_given_token"].uncertainty,
        "layers": [layer_figures(*layer) for layer in zip(range(num_layers), numbers, counts, strict=True)],
    }


def shares(choices: Choices, num_experts: int) -> list[float]:
    return (np.bincount(choices.ravel(), minlength=num_experts) / choices.size).tolist()


class Neighbours:
    """Pairs of consecutive tokens."""

    def __init__(self, follows: Bool[np.ndarray, " tokens"], domains: Labels, names: list[str]) -> None:
        self.second = np.flatnonzero(follows)
        self.by_domain = {name: domains[self.second] == index for index, name in enumerate(names)}
        # Random pairs come from one domain. Otherwise an expert that favours a domain would seem to repeat.
        self.strangers = self.second[shuffle_within(domains[self.second], np.random.default_rng(0))]

    def repeats(self, choices: Choices, num_experts: int) -> dict[str, Any]:
        """How often a pair has an expert in common."""
        is_chosen = np.zeros((len(choices), num_experts), bool)
        np.put_along_axis(is_chosen, choices, True, axis=1)
        sets, k = np.packbits(is_chosen, axis=1), choices.shape[1]
        real, shuffled = (
            (sets[self.second - 1] & sets[other]).max(axis=1) > 0 for other in (self.second, self.strangers)
        )
        return {
            "rate": _mean(real),
            "shuffled": _mean(shuffled),
            "uniform": 1 - math.comb(num_experts - k, k) / math.comb(num_experts, k),
            "by_domain": {name: _mean(real[is_in]) for name, is_in in self.by_domain.items()},
        }


def characteristic_tokens(
    tokens: Labels, experts: Labels, num_experts: int, label: Callable[[int], str]
) -> list[list[dict[str, Any]]]:
    """For each expert, the tokens that add most to I(expert; token): they are frequent, and mostly go to it."""
    _, where, counts = np.unique(pair(tokens, experts), return_index=True, return_counts=True)
    token, expert = tokens[where], experts[where]
    loyalty = counts / np.bincount(tokens)[token]
    scores = counts * np.log(loyalty / (np.bincount(experts)[expert] / len(experts)))
    ranked = np.argsort(-scores, kind="stable")
    ranked = ranked[(scores[ranked] > 0) & (counts[ranked] >= MIN_COUNT)]
    return [
        [
            {"token": label(int(token[i])), "id": int(token[i]), "count": int(counts[i]), "share": float(loyalty[i])}
            for i in ranked[expert[ranked] == number][:CHARACTERISTIC_TOKENS]
        ]
        for number in range(num_experts)
    ]


def _mean(values: Bool[np.ndarray, " pairs"]) -> float | None:
    return float(values.mean()) if len(values) else None
