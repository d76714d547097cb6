import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.model import Inputs
from lm_core.sampling import Sampling, draw
from octavo import MLPConfig, UserError
from tests.helpers import init, logits, tiny


def with_random_weights(model, config):
    return dataclasses.replace(model, config=config, variables=init(config))


def greedy_without_a_cache(model, prompt, count):
    tokenizer, lookback = model.tokenizer, model.config.lookback
    ids, new = tokenizer.encode_prompt(prompt), []
    while len(new) < count and tokenizer.end_id not in new:
        row = [tokenizer.start_id] * lookback + ids + new
        inputs = Inputs.of(jnp.array([row + [0] * (40 - len(row))]))
        new.append(
            int(logits(model.config, model.variables, inputs)[0, len(ids + new) - 1, : tokenizer.vocab_size].argmax())
        )
    return new


@pytest.mark.parametrize(
    "config",
    [tiny(), tiny(sliding_window=4), MLPConfig(vocab_size=27, context=4, initialisation="normal", dtype="float32")],
    ids=["transformer", "window", "mlp"],
)
def test_cached_decoding_of_uneven_prompts_equals_the_full_forward_pass(moe_run, config):
    model, prompts = with_random_weights(moe_run, config), ["", "ba", "kolu mi", "sa re ti do"]
    samples = model.sample(prompts, max_tokens=20, temperature=0).samples
    assert [sample.token_ids for sample in samples] == [greedy_without_a_cache(model, prompt, 20) for prompt in prompts]
    assert max(len(sample.token_ids) for sample in samples) == 20


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_worked_distribution(settings, expected):
    log_probabilities, keys = jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])), jax.random.split(jax.random.key(0), 20_000)
    drawn = jax.jit(jax.vmap(lambda key: draw(log_probabilities, key, Sampling(**settings))))(keys)
    frequencies = np.bincount(drawn, minlength=4) / len(keys)
    np.testing.assert_allclose(frequencies, expected, atol=0.012)
    assert not frequencies[np.equal(expected, 0)].any()


def test_padding_ids_are_never_drawn_and_an_endless_model_stops_at_the_cap(mlp_run):
    model = with_random_weights(mlp_run, MLPConfig(vocab_size=40))
    bias = jnp.zeros(40).at[model.tokenizer.vocab_size :].set(50).at[model.tokenizer.end_id].set(-50)
    params = {**model.variables["params"], "head": {**model.variables["params"]["head"], "bias": bias}}
    for sample in dataclasses.replace(model, variables={"params": params}).sample(num_samples=4, max_tokens=9).samples:
        assert len(sample.token_ids) == len(sample.text) == 9
        assert max(sample.token_ids) < model.tokenizer.vocab_size


def test_the_seed_decides_the_samples_and_names_end(mlp_run):
    first, again, other = (mlp_run.sample(num_samples=8, seed=seed).samples for seed in (1, 1, 2))
    assert first == again != other
    assert len({sample.text for sample in first}) > 4
    assert all(sample.token_ids.index(mlp_run.tokenizer.end_id) == len(sample.text) for sample in first)


def test_a_prompt_outside_the_vocabulary_is_refused(mlp_run):
    with pytest.raises(UserError, match="'Ω'"):
        mlp_run.sample("baΩ")
