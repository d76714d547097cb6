import collections
import functools

import jax
import numpy as np
import pytest

import octavo
from lm_core.data.prepare import open_corpus
from lm_core.model import Inputs
from mlp_lm.ngram import KneserNey
from tests.helpers import logits


def test_a_bigram_matches_a_worked_example():
    # a b | a b | c b |, with a=1, b=2, c=3. So few counts fall back to discounts of 0.5, 1 and 1.5.
    model = KneserNey(np.array([1, 2, 0, 1, 2, 0, 3, 2, 0]), order=2, vocab_size=4, end_id=0)
    # Of 5 different bigrams, 2 end in b and 1 in each other word. The discounts free half the mass for a uniform 1/4.
    b, other = (2 - 1) / 5 + 0.5 / 4, (1 - 0.5) / 5 + 0.5 / 4
    expected = [
        (2 - 1) / 3 + 1.5 / 3 * other,  # a, after the start
        (2 - 1) / 2 + 1 / 2 * b,  # b, after a
        1.5 / 3 * other,  # c, which never followed b
        0.5 / 1 * other,  # the end, which never followed c
    ]
    assert np.exp(-model.losses(np.array([1, 2, 3, 0]))) == pytest.approx(expected)


def grams(stream, order):
    history = (0,) * (order - 1)
    for word in stream.tolist():
        yield (*history, word)
        history = (*history, word)[1:] if word else (0,) * (order - 1)


def textbook(train, order, vocab_size):
    """Chen and Goodman's recursion, on dictionaries."""
    counts = {order: collections.Counter(grams(train, order))}
    for n in range(order - 1, 0, -1):
        counts[n] = collections.Counter(gram[1:] for gram in counts[n + 1])

    @functools.cache
    def discounts(n):
        n1, n2, n3, n4 = (list(counts[n].values()).count(c) for c in (1, 2, 3, 4))
        y = n1 / (n1 + 2 * n2)
        return 0, 1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3

    def probability(gram):
        if not gram:
            return 1 / vocab_size
        table, discount = counts[len(gram)], discounts(len(gram))
        followers = [count for other, count in table.items() if other[:-1] == gram[:-1]]
        if not followers:
            return probability(gram[1:])
        freed = sum(discount[min(count, 3)] for count in followers)
        return (table[gram] - discount[min(table[gram], 3)] + freed * probability(gram[1:])) / sum(followers)

    return probability


def random_stream(seed, size, vocab_size):
    return np.append((np.random.default_rng(seed).zipf(1.3, size) + 298) % vocab_size, 0)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_any_order_matches_the_textbook_recursion(order):
    train, test = random_stream(0, 3000, 300), random_stream(1, 100, 300)
    expected = list(map(textbook(train, order, 300), grams(test, order)))
    assert np.exp(-KneserNey(train, order, 300, end_id=0).losses(test)) == pytest.approx(expected)


def test_probabilities_add_up_to_one_after_any_history():
    model = KneserNey(random_stream(0, 500, 6), order=4, vocab_size=7, end_id=0)
    for history in np.random.default_rng(0).integers(0, 7, (20, 3)):
        total = sum(np.exp(-model.losses(np.array([*history, word, 0]))[3]) for word in range(7))
        assert total == pytest.approx(1)


def test_eval_scores_the_ngram_and_its_mixture_on_the_models_own_tokens(mlp_run, tmp_path):
    (tmp_path / "a.txt").write_text("bo\n")
    stream = np.array([*mlp_run.tokenizer.encode(["bo"])[0], 0])
    train = open_corpus(mlp_run.run.config.data).sources["corpus"].splits["train"].stream
    ngram = np.exp(-KneserNey(train, 3, mlp_run.tokenizer.vocab_size, 0).losses(stream))
    inputs = Inputs.of(jax.numpy.array([[0, 0, 0, *stream[:2]]]))
    model = jax.nn.softmax(logits(mlp_run.config, mlp_run.variables, inputs))[0, np.arange(3), stream]
    for weight in (1, 0.3):
        score = octavo.evaluate(mlp_run, data=tmp_path / "a.txt", ngram=3, ngram_weight=weight)["data"]
        assert (score.tokens, score.loss) == (3, pytest.approx(-np.log(weight * ngram + (1 - weight) * model).mean()))
