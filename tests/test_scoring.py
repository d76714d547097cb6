import dataclasses
import math
import time

import jax
import jax.numpy as jnp
import pytest

import octavo
from lm_core.backend.cpu import map_in_pairs
from lm_core.model import Inputs
from tests.helpers import logits, made_up_words, moe_config, snapshot


def test_every_token_is_scored_once_at_any_batch_size(moe_run, tmp_path):
    text = " ".join(made_up_words(60, seed=1))[:150]
    (tmp_path / "a.txt").write_text(text)
    ids = jnp.array([moe_run.tokenizer.encode_prompt(text)])
    nats = 0.0
    for start in range(0, 150, 16):
        window = ids[:, start : start + 17]
        log_probabilities = jax.nn.log_softmax(logits(moe_run.config, moe_run.variables, Inputs.of(window[:, :-1])))
        nats -= float(jnp.take_along_axis(log_probabilities, window[:, 1:, None], axis=2).sum())
    for batch_size in (1, 4, 16):
        score = octavo.evaluate(moe_run, data=tmp_path / "a.txt", batch_size=batch_size)["data"]
        assert (score.tokens, score.loss) == (150, pytest.approx(nats / 150, abs=1e-5))
        assert score.perplexity == pytest.approx(math.exp(nats / 150), rel=1e-4)


def test_a_list_scores_each_letter_and_each_ending(mlp_run, names_file):
    scores = octavo.evaluate(mlp_run)
    assert list(scores) == ["train", "validation", "test"]
    assert sum(score.tokens for score in scores.values()) == len(names_file.read_text())


@pytest.mark.parametrize(("tokenizer", "tokens"), [("char", 2), ("byte", 6)])
def test_bits_per_byte_counts_bytes_however_they_are_tokenized(tmp_path, tokenizer, tokens):
    (tmp_path / "train.txt").write_text("é🙂" * 100)
    (tmp_path / "a.txt").write_text("é🙂")
    settings = {"data.tokenizer": tokenizer, "steps": 1, "model": octavo.MLPConfig(hidden_dim=4)}
    model = octavo.train(moe_config(tmp_path / "train.txt", settings), tmp_path / "run")
    uniform = dataclasses.replace(model, variables=jax.tree.map(jnp.zeros_like, model.variables))
    score = octavo.evaluate(uniform, data=tmp_path / "a.txt")["data"]
    assert score.bits_per_byte == pytest.approx(tokens * math.log2(model.tokenizer.vocab_size) / 6)


def test_opening_scoring_and_sampling_change_nothing(mlp_run):
    before = snapshot(mlp_run.run.folder)
    model = octavo.load(mlp_run.run.folder)
    assert octavo.evaluate(model, "test") == octavo.evaluate(mlp_run, "test")
    assert model.sample(max_tokens=5).samples == mlp_run.sample(max_tokens=5).samples
    assert snapshot(mlp_run.run.folder) == before


def test_batches_come_back_in_order_and_few_are_read_ahead():
    read = []

    def compute(number):
        time.sleep(0.02 * (number % 2))
        return number

    for number, result in enumerate(map_in_pairs(compute, (read.append(n) or n for n in range(9)))):
        assert result == number
        assert len(read) <= number + 3
    assert number == 8
