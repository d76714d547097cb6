"""A model whose outputs are NaN or infinite is refused by everything that reports on them."""

import dataclasses
import json

import jax.numpy as jnp
import pytest
import safetensors.numpy

import octavo
from lm_core.inference.trained import NotFinite
from octavo.exporting import export
from tests.corpora import write


@pytest.fixture(scope="module")
def overflowing(moe_run, tmp_path_factory):
    """Its weights fit in float16, and its activations do not."""
    folder = export(moe_run, tmp_path_factory.mktemp("overflowing"), dtype="float16")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in tensors:
        if "input_layernorm" in name or "v_proj" in name:
            tensors[name][...] = 60_000
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    write(folder / "a.txt", "ba kolu mi")
    write(folder / "a.jsonl", json.dumps({"sentence_good": "ba", "sentence_bad": "ab"}))
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        ("eval", "--data=a.txt", "--json"),
        ("eval", "--task=a.jsonl"),
        ("routing", "--data", "text=a.txt", "--json"),
        ("sample", "--max_tokens=3"),
        ("sample", "--max_tokens=3", "--temperature=0", "--expert_cache=2"),
    ],
    ids=" ".join,
)
def test_a_model_that_overflows_its_dtype_is_refused_with_a_remedy_that_works(
    arguments, overflowing, command, monkeypatch
):
    monkeypatch.chdir(overflowing)
    status, output, errors = command(*arguments, "--model=.")
    assert (status, output) == (2, "")
    assert "--dtype=float32" in errors
    if "--expert_cache=2" not in arguments:
        assert command(*arguments, "--model=.", "--dtype=float32")[0] == 0


def test_the_harness_gets_no_nan(overflowing):
    pytest.importorskip("lm_eval")
    from tests.test_lm_eval import ask

    model = octavo.load(overflowing)
    requests = {"loglikelihood": ("ba", "ko"), "loglikelihood_rolling": ("ba",), "generate_until": ("ba", {})}
    for kind, arguments in requests.items():
        with pytest.raises(NotFinite):
            ask(model, kind, arguments)


def with_bias(model, change):
    head = model.variables["params"]["head"]
    params = {**model.variables["params"], "head": {**head, "bias": change(head["bias"])}}
    return dataclasses.replace(model, variables={**model.variables, "params": params})


@pytest.mark.parametrize("value", [jnp.nan, jnp.inf])
def test_one_bad_logit_is_enough(mlp_run, value):
    model = with_bias(mlp_run, lambda bias: bias.at[3].set(value))
    for use in (model.sample, lambda: octavo.evaluate(model, "test", ngram=2, ngram_weight=0.5)):
        with pytest.raises(NotFinite, match="damaged"):
            use()


def test_a_model_may_rule_tokens_out(mlp_run):
    model = with_bias(mlp_run, lambda bias: jnp.full_like(bias, -jnp.inf).at[3].set(0))
    assert model.sample(max_tokens=4).samples[0].token_ids == [3] * 4
