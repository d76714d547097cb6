import dataclasses
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo
from lm_core.backend import programs
from lm_core.data.tokenizer import END, byte_pair_tokenizer
from lm_core.inference import decoding, sampling
from lm_core.inference.drawing import draw
from lm_core.inference.sampling import Sampling, Writer
from lm_core.model import Inputs
from moe_lm.routers import DocumentPool
from octavo import MLPConfig, UserError
from octavo.exporting import export
from tests.helpers import init, logits, on_devices, tiny

draw_many = jax.jit(jax.vmap(draw, (None, 0, None)))


def with_random_weights(model, config):
    return dataclasses.replace(model, config=config, variables=init(config))


def greedy_without_a_cache(model, prompt, count):
    tokenizer, lookback = model.tokenizer, model.config.lookback
    ids, new = tokenizer.encode_prompt(prompt), []
    while len(new) < count and not set(new) & set(model.stop_ids or [tokenizer.end_id]):
        row = [tokenizer.start_id] * lookback + ids + new
        inputs = Inputs.of(jnp.array([row + [0] * (48 - len(row))]))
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
    "config",
    [tiny(router=DocumentPool()), MLPConfig(vocab_size=27, context=4, initialisation="normal", dtype="float32")],
    ids=["transformer", "mlp"],
)
def test_samples_that_share_a_long_prompts_prefill_equal_those_that_do_not(moe_run, config):
    model, prompt = with_random_weights(moe_run, config), "sa re ti do kolu mi ba"
    shared = model.sample(prompt, 3, max_tokens=8).samples
    assert shared == model.sample([prompt] * 3 + ["ba"], max_tokens=8).samples[:3]
    assert len({sample.text for sample in shared}) > 1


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
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1e300}, [0.25] * 4),
    ],
)
def test_draws_follow_the_worked_distribution(settings, expected):
    log_probabilities, keys = jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])), jax.random.split(jax.random.key(0), 20_000)
    drawn = draw_many(log_probabilities, keys, Sampling(**settings).rule)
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


def test_a_prompt_that_cannot_be_continued_is_refused(mlp_run):
    for prompt, cause in (("baΩ", "'Ω'"), ("ba\udcff", "not UTF-8"), ("a" * 20_000, "20,001 tokens")):
        with pytest.raises(UserError, match=cause):
            mlp_run.sample(prompt)


def test_top_k_and_top_p_keep_what_a_sort_keeps():
    rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 3000)
    for _ in range(20):
        scores, top_k, top_p = rng.normal(0, 0.5, 30).astype(np.float32), int(rng.integers(1, 35)), rng.uniform(0.1, 1)
        order = np.argsort(-scores)[:top_k]
        shares = np.exp(scores[order]) / np.exp(scores[order]).sum()
        expected = order[np.cumsum(shares) - shares < top_p]
        assert set(draw_many(scores, keys, Sampling(top_k=top_k, top_p=top_p).rule).tolist()) == set(expected)


@pytest.mark.parametrize("window", [None, 36])
def test_the_cache_grows_and_no_write_is_clamped(moe_run, monkeypatch, window):
    monkeypatch.setattr(decoding, "MIN_CACHE", 16)  # 32 slots at first, for 16 + 40 tokens.
    model = dataclasses.replace(
        with_random_weights(moe_run, tiny(sliding_window=window, num_experts=1)), stop_ids=(99,)
    )
    assert model.sample("ba", max_tokens=40, temperature=0).samples[0].token_ids == greedy_without_a_cache(
        model, "ba", 40
    )


def test_new_prompts_and_settings_compile_nothing(moe_run):
    moe_run.sample("b", max_tokens=2)
    compiled = programs._program.cache_info().misses
    for length in range(1, 15):
        moe_run.sample("a" * length, max_tokens=10 * length, seed=length, temperature=length / 9, top_k=length)
    assert programs._program.cache_info().misses <= compiled + 1  # The loop, if the first sample ended at once.


def test_a_huge_max_tokens_costs_nothing_until_it_is_used(moe_run):
    model = dataclasses.replace(with_random_weights(moe_run, tiny()), stop_ids=tuple(range(8)))
    (sample,) = model.sample(max_tokens=10**12).samples
    assert [id_ < 8 for id_ in sample.token_ids] == [False] * (len(sample.token_ids) - 1) + [True]
    assert len(sample.text) == len(sample.token_ids) - 1


def test_a_sample_does_not_depend_on_its_batch(mlp_run, monkeypatch):
    thousand = mlp_run.sample(num_samples=1000, max_tokens=12).samples
    assert len(thousand) == 1000
    assert thousand[:64] != thousand[64:128]
    monkeypatch.setattr(sampling, "MAX_ROWS", 8)
    assert mlp_run.sample(num_samples=70, max_tokens=12).samples == thousand[:70]


def test_streamed_pieces_add_up_to_each_sample(moe_run):
    pieces = [[], [], []]
    options = {"prompt": ["ba", "", "kolu"], "max_tokens": 30}
    samples = moe_run.sample(**options, on_text=lambda number, text: pieces[number].append(text)).samples
    assert ["".join(parts) for parts in pieces] == [sample.text for sample in samples]
    assert max(map(len, pieces)) > 4
    assert samples == moe_run.sample(**options).samples


def test_emoji_streamed_a_byte_at_a_time_arrive_whole():
    tokenizer = byte_pair_tokenizer([], 257)
    writer, pieces = Writer(tokenizer, [tokenizer.start_id], (tokenizer.end_id,)), []
    for id_ in tokenizer.encode(["🙂🙂"])[0]:
        writer.ids.append(id_)
        pieces.append(writer.new_text(is_last=False))
    assert pieces == ["", "", "", "🙂"] * 2


def test_a_sample_and_its_stream_end_before_the_first_string_of_until():
    tokenizer, rng = byte_pair_tokenizer(["aab é🙂 ab"] * 9, 262), random.Random(0)
    for _ in range(200):
        text, *until = ("".join(rng.choices("ab é🙂", k=count)) for count in (20, 2, 3))
        [ids], pieces = tokenizer.encode([text]), []
        writer = Writer(tokenizer, [tokenizer.start_id], (tokenizer.end_id,), tuple(until))
        for first in range(0, len(ids), 3):
            writer.add(ids[first : first + 3])
            pieces.append(writer.new_text(is_last=first + 3 >= len(ids)))
        count = next((n for n in range(len(ids)) if any(s in tokenizer.decode(ids[:n]) for s in until)), len(ids))
        drawn = tokenizer.decode(ids[:count])
        expected = drawn[: min((drawn.index(stop) for stop in until if stop in drawn), default=None)]
        assert writer.sample() == (expected, ids[:count])
        assert "".join(pieces) == expected


def test_until_may_name_a_special_token(mlp_run):
    endless = dataclasses.replace(mlp_run, stop_ids=(99,))
    assert endless.sample(num_samples=8, until=[END]).samples == mlp_run.sample(num_samples=8).samples


def test_the_command_prints_what_its_json_holds_for_several_prompts(moe_run, command):
    flags = f"--model={moe_run.run.folder}", "--prompt=ba ko", "--prompt", "mi", "--num_samples=2", "--max_tokens=9"
    samples = json.loads(command("sample", *flags, "--json")[1])["samples"]
    status, output, errors = command("sample", *flags)
    prompts = ["ba ko", "ba ko", "mi", "mi"]
    assert output.splitlines() == [prompt + sample["text"] for prompt, sample in zip(prompts, samples, strict=True)]
    assert status == 0
    assert "tokens/s" in errors


def _sample_after_export(folder, out):
    model = octavo.load(export(folder, out))
    return model.mesh.size, model.sample(["ba", "", "kolu"], max_tokens=12).samples


def test_export_import_and_sampling_on_a_mesh_equal_one_device(moe_run, tmp_path):
    expected = moe_run.sample(["ba", "", "kolu"], max_tokens=12).samples
    assert on_devices(16, _sample_after_export, moe_run.run.folder, tmp_path / "out") == (16, expected)
