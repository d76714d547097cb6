"""The routing figures, against worked values on planted routings and against plain loops."""

import math
from collections import Counter

import numpy as np
import pytest

from moe_lm.analysis.information import Information, shuffle_within
from moe_lm.analysis.routes import Routes
from moe_lm.analysis.statistics import routing_figures


def figures_of(tokens, experts, num_experts=8, passage=10**9):
    """`tokens` has a row a domain, and `experts` one or k choices for each token."""
    routes = {}
    for domain, (row, choices) in enumerate(zip(tokens, experts, strict=True)):
        choices = np.asarray(choices).reshape(len(row), 1, -1)
        routes[f"d{domain}"] = Routes(
            np.asarray(row), np.arange(len(row)) % passage > 0, choices, np.ones(choices.shape)
        )
    figures = routing_figures(routes, num_experts, str)
    return figures | figures["layers"][0]


def plain_information(experts, about, given):
    counts = [Counter(zip(*columns, strict=True)) for columns in ((experts, about, given), (experts, given))]
    with_given, alone = Counter(zip(about, given, strict=True)), Counter(given)
    return sum(
        count / len(experts) * math.log2(count * alone[g] / (counts[1][e, g] * with_given[a, g]))
        for (e, a, g), count in counts[0].items()
    )


# Four domains, each of the same 16 tokens in turn.
TOKENS = np.tile(np.arange(16), (4, 500))
NATS = math.log(2)


def test_routing_by_token_is_all_syntax():
    figures = figures_of(TOKENS, TOKENS % 8)
    token, topic = figures["information"]["token"], figures["information"]["domain_given_token"]
    assert (figures["entropy"], token["bits"], token["ceiling"]) == (3, 3, 3)
    assert token["excess"] == pytest.approx(3, abs=0.005)
    assert topic == {"bits": 0, "shuffled": 0, "shuffled_std": 0, "excess": 0, "ceiling": 0, "placebo": 0}
    assert figures["shares"]["first_choice"]["d2"] == [1 / 8] * 8
    assert figures["repeats"]["first_choice"]["rate"] == 0
    assert figures["characteristic_tokens"][3] == [
        {"token": str(token), "id": token, "count": 2000, "share": 1} for token in (3, 11)
    ]


def test_routing_by_domain_is_all_topic():
    figures = figures_of(TOKENS, np.broadcast_to(2 * np.arange(4)[:, None], TOKENS.shape))
    token, topic = figures["information"]["token"], figures["information"]["domain_given_token"]
    assert (token["bits"], topic["bits"], figures["domain_entropy_given_token"]) == (0, 2, 2)
    assert topic["excess"] == pytest.approx(2, abs=0.005)
    assert figures["shares"]["first_choice"]["d1"] == [0, 0, 1, 0, 0, 0, 0, 0]
    # Neighbours always agree, but so do strangers from the same domain: nothing lingers.
    repeats = figures["repeats"]["first_choice"]
    assert (repeats["rate"], repeats["shuffled"], repeats["uniform"]) == (1, 1, 1 / 8)
    assert figures["characteristic_tokens"] == [[]] * 8


def test_random_routing_matches_chance():
    choices = np.random.default_rng(0).random((*TOKENS.shape, 8)).argsort()[..., :2]
    figures = figures_of(TOKENS, choices)
    # With no link, 2 N ln(2) I is chi-squared, so its mean is the degrees of freedom.
    for name, freedom in {"token": 7 * 15, "domain": 7 * 3, "domain_given_token": 7 * 3 * 16}.items():
        estimate, unit = figures["information"][name], 1 / (2 * TOKENS.size * NATS)
        spread = math.sqrt(2 * freedom) * unit
        assert estimate["shuffled"] == pytest.approx(freedom * unit, abs=spread)
        assert abs(estimate["excess"]) < 3 * spread
    for kind, chance in {"first_choice": 1 / 8, "any_choice": 1 - 6 / 8 * 5 / 7}.items():
        repeats = figures["repeats"][kind]
        assert repeats["uniform"] == pytest.approx(chance)
        assert [repeats["rate"], repeats["shuffled"]] == pytest.approx([chance] * 2, abs=0.01)


def test_a_large_vocabulary_fakes_information_and_the_baseline_takes_it_out():
    rng = np.random.default_rng(1)
    tokens = rng.integers(5000, size=(2, 10_000))
    information = figures_of(tokens, rng.integers(64, size=tokens.shape), 64)["information"]
    assert information["token"]["bits"] > 3.5
    assert information["domain_given_token"]["bits"] > 0.5
    assert [information[name]["excess"] for name in information] == pytest.approx([0, 0, 0], abs=0.01)


def test_domains_that_differ_only_in_their_tokens_show_no_topic():
    """Each token leans to a domain and to an expert. A shuffle of all tokens would be the wrong baseline here."""
    rng = np.random.default_rng(2)
    tokens = np.stack([rng.integers(0, 1500, 10_000), rng.integers(500, 2000, 10_000)])
    experts = np.where(rng.random(tokens.shape) < 0.8, tokens // 250, rng.integers(8, size=tokens.shape))
    information = figures_of(tokens, experts)["information"]
    assert information["domain"]["excess"] > 0.1
    assert information["domain_given_token"]["bits"] > 0.05
    assert information["domain_given_token"]["excess"] == pytest.approx(0, abs=0.01)
    everywhere = plain_information(rng.permutation(experts.ravel()), np.repeat([0, 1], 10_000), tokens.ravel())
    assert everywhere > 2 * information["domain_given_token"]["shuffled"]


def test_the_placebo_tells_a_router_that_follows_passages_from_one_that_follows_domains():
    rng = np.random.default_rng(3)
    tokens = rng.integers(16, size=(4, 10_000))
    by_passage, by_domain = rng.integers(32, size=(4, 100)), 8 * np.arange(4)[:, None] + rng.integers(2, size=(4, 100))
    lucky, real = (
        figures_of(tokens, experts.repeat(100, axis=1), 32, passage=100)["information"]["domain_given_token"]
        for experts in (by_passage, by_domain)
    )
    # 400 passages are 400 draws, however many tokens they hold.
    assert [lucky["excess"], lucky["placebo"]] == pytest.approx([31 * 3 / (2 * 400 * NATS)] * 2, abs=0.05)
    assert real["excess"] > 1.95
    assert real["placebo"] < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_figures_equal_plain_loops(seed):
    rng = np.random.default_rng(seed)
    num_experts, k = [(3, 1), (8, 2), (64, 8), (300, 3), (4, 4)][seed]
    tokens = [rng.integers(70_000, 70_020, length) for length in rng.integers(20, 200, 3)]
    choices = [(rng.random((len(row), num_experts)) + np.arange(num_experts) / 9).argsort()[:, :k] for row in tokens]
    figures = figures_of(tokens, [row.astype(np.min_scalar_type(num_experts)) for row in choices], num_experts)

    flat, first = np.concatenate(tokens), np.concatenate(choices)[:, 0]
    domains = np.repeat(range(3), [len(row) for row in tokens])
    questions = {"token": (flat, 0 * flat), "domain": (domains, 0 * flat), "domain_given_token": (domains, flat)}
    for name, (about, given) in questions.items():
        estimate = figures["information"][name]
        assert estimate["bits"] == pytest.approx(plain_information(first, about, given), abs=1e-9)
        assert estimate["bits"] <= estimate["ceiling"] + 1e-9
    for domain, row in enumerate(choices):
        overlap = np.mean([bool({*row[at]} & {*row[at - 1]}) for at in range(1, len(row))])
        assert figures["repeats"]["any_choice"]["by_domain"][f"d{domain}"] == overlap
        assert figures["shares"]["any_choice"][f"d{domain}"] == [np.mean(row == e) for e in range(num_experts)]


def test_a_shuffle_stays_in_its_groups_and_mixes_them():
    groups = np.random.default_rng(0).integers(5, size=1000)
    permutation = shuffle_within(groups, np.random.default_rng(1))
    assert sorted(permutation) == list(range(1000))
    assert (groups[permutation] == groups).all()
    assert np.mean(permutation == np.arange(1000)) < 0.03


def test_a_token_that_gives_its_domain_away_leaves_nothing_to_tell():
    tokens = np.random.default_rng(0).integers(77, size=999)
    assert Information(tokens % 3, given=tokens).uncertainty == 0


def test_each_layer_keeps_its_own_number_and_its_own_count_of_experts():
    tokens = np.arange(64)
    experts = np.stack([tokens % 4, tokens % 8], axis=1)[..., None]
    routes = {"text": Routes(tokens, tokens > 0, experts, np.ones(experts.shape))}
    figures = routing_figures(routes, [4, 8], str, [1, 5])
    found = [(layer["layer"], layer["load"], layer["repeats"]["any_choice"]["uniform"]) for layer in figures["layers"]]
    assert found == [(1, [1 / 4] * 4, 1 / 4), (5, [1 / 8] * 8, 1 / 8)]
    assert [layer["layer"] for layer in routing_figures(routes, 8, str)["layers"]] == [0, 1]
