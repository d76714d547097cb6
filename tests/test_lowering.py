"""The whole training step lowers for hardware that is not here. That checks shapes and primitives, not speed."""

import functools

import jax
import jax.numpy as jnp
import pytest

from lm_core.data.batches import Batch
from lm_core.mesh import ROWS
from lm_core.model import Inputs
from lm_core.placement import placed
from lm_core.training.state import abstract_state
from lm_core.training.step import train_step
from octavo import load_config

ODD_SHAPE = {"model.num_layers": 1, "model.dim": 200, "model.head_dim": 20, "model.expert_dim": 1100}
ODD_SHAPE |= {"data.seq_len": 333, "model.sliding_window": 100, "model.dtype": "bfloat16"}


def lower(config, devices, platform, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu" if platform == "cuda" else platform)
    mesh = config.mesh.abstract(config.model, devices)
    tokens, domains = (
        placed(jax.ShapeDtypeStruct(shape, jnp.int32), mesh, ROWS)
        for shape in ((config.batch_size, config.data.seq_len), (config.batch_size,))
    )
    state, batch = abstract_state(config, mesh), Batch(Inputs(tokens, tokens, tokens, domains), tokens)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(functools.partial(train_step, config)).trace(state, batch)
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("devices", "dtype"), [(1, "bfloat16"), (8, "float32")])
def test_the_step_lowers_for_tpu(devices, dtype, monkeypatch):
    config = load_config("moe", ODD_SHAPE | {"model.vocab_size": 1024, "model.dtype": dtype})
    text = lower(config, devices, "tpu", monkeypatch)
    assert "tpu_custom_call" in text
    assert ("splash_mha_dkv" in text) == (dtype == "bfloat16")


def test_the_step_lowers_for_cuda_and_holds_no_dense_experts_or_whole_logits(monkeypatch):
    config = load_config(
        "gpu", {"microbatches": 16, "model.vocab_size": 32_000, "model.num_layers": 1, "model.dtype": "bfloat16"}
    )
    assert "x32000xf32>" in (text := lower(config, 1, "cuda", monkeypatch))
    assert "tensor<8192x32000x" not in text
    assert "tensor<8x1024x32000x" not in text
    assert "tensor<8x2432x2048xbf16>" in text  # Each expert has a little over a quarter of the 8,192 tokens.
    assert "8192x2048x" not in text


def test_the_step_lowers_for_several_gpus(monkeypatch):
    config = load_config("moe", ODD_SHAPE | {"model.vocab_size": 1024, "mesh.expert": 4, "batch_size": 64})
    assert "all_gather" in lower(config, 8, "cuda", monkeypatch)


@pytest.mark.slow
def test_mixtral_lowers_for_128_tpu_chips(monkeypatch):
    text = lower(load_config("mixtral_8x7b"), 128, "tpu", monkeypatch)
    assert "num_partitions = 128" in text
    assert text.count("tensor<8x14336x4096xf32>") >= 32 * 2 * 3  # Gate and up with two moments, in every layer.
    assert "tpu_custom_call" in text
    assert "splash_mha_dkv" in text
