"""Meshes of simulated devices. Functions that `on_devices` calls run in a process of their own."""

import dataclasses
import functools
import math
import re
from unittest import mock

import jax
import numpy as np
import pytest

import octavo
from lm_core.mesh import load_rows
from lm_core.placement import MeshConfig, abstract_variables, inference_mesh, shardings
from lm_core.training.state import abstract_state, initial_state
from lm_core.training.step import compute_gradients, train_step
from octavo import Config, DataConfig, MLPConfig, OptimizerConfig, UserError
from tests.helpers import TINY, assert_close, init, on_devices, random_batch, tiny

MODEL = tiny(num_layers=1)
MIXED = MeshConfig(data=2, fsdp=2, expert=2)


def config_of(model, **settings):
    return Config(model=model, data=DataConfig(path="unused"), **settings)


def build(settings, model):
    """The mesh on as many of the devices as it needs."""
    devices = jax.devices()[: math.prod(settings.given.values())]
    with mock.patch("jax.devices", return_value=devices), mock.patch("jax.device_count", return_value=len(devices)):
        return settings.build(model)


def split_batch(batch, mesh):
    batch = jax.device_get(batch)
    return load_rows(lambda mine: jax.tree.map(lambda x: x[mine], batch), len(batch.targets), mesh)


def raw_gradients(config, settings, variables, batch):
    mesh = build(settings, config.model)
    variables = jax.device_put(variables, shardings(abstract_variables(config.model, mesh)))
    with jax.set_mesh(mesh):
        compute = jax.jit(compute_gradients, static_argnums=0)
        gradients, _, metrics = compute(config, variables, split_batch(batch, mesh), jax.random.key(0))
    return jax.device_get((gradients, metrics))


def compare_with_one_device(config, meshes, batch):
    variables = init(config.model)
    expected = raw_gradients(config, MeshConfig(), variables, batch)
    for settings in meshes:
        assert_close(raw_gradients(config, settings, variables, batch), expected)


def each_axis():
    batch = random_batch(8, 32)
    # Padding in one row only, so that a mean of the devices' means would be wrong.
    batch = batch._replace(
        inputs=batch.inputs._replace(documents=batch.inputs.documents.at[0, 5:].set(0)),
        targets=batch.targets.at[0, 5:].set(-1),
    )
    meshes = [MeshConfig(**{axis: size}) for size in (2, 8) for axis in ("data", "fsdp", "expert")]
    compare_with_one_device(config_of(MODEL), [*meshes, MIXED], batch)


def other_steps_and_models():
    compare_with_one_device(
        config_of(tiny(num_layers=1, remat=True, dropout=0.1), microbatches=2), [MIXED], random_batch(16, 32)
    )
    with mock.patch("lm_core.loss.chunk_tokens", return_value=3):  # Each device's loss in several chunks.
        compare_with_one_device(config_of(tiny(num_layers=1, num_experts=1)), [MIXED], random_batch(8, 8))
    mlp = MLPConfig(vocab_size=27, context=1, dropout=0.1, dtype="float32")
    compare_with_one_device(config_of(mlp), [MIXED], random_batch(8, 4))


def all_tokens_on_one_device():
    variables = jax.device_get(init(MODEL))
    router = variables["params"]["layer_0"]["experts"]["router"]["logits"]
    router["weight"] = np.zeros_like(router["weight"])  # Ties go to experts 0 and 1, which share a device.
    # So few tokens travel along `fsdp` too, as they do when decoding.
    batch, mesh = random_batch(8, 2), MeshConfig(fsdp=2, expert=4)
    expected = raw_gradients(config_of(MODEL), MeshConfig(), variables, batch)
    assert expected[1]["experts/load"].tolist() == [[0.5, 0.5, 0, 0, 0, 0, 0, 0]]
    for kernel in ("gpu", "tpu"):
        config = config_of(dataclasses.replace(MODEL, kernel=kernel))
        assert_close(raw_gradients(config, mesh, variables, batch), expected)


def every_comparison():
    each_axis()
    other_steps_and_models()
    all_tokens_on_one_device()


@pytest.mark.slow
def test_loss_and_raw_gradients_do_not_depend_on_the_mesh():
    on_devices(8, every_comparison)


WIDE = tiny(num_layers=1, dim=32, expert_dim=48, vocab_size=50)
ROWS, LENGTH = 8, 101
"""No weight has a factor of 101, so an array that has is made of tokens."""


def compiled_step(settings):
    """The state, and the shapes that each kind of collective in the compiled step returns."""
    config = config_of(WIDE, optimizer=OptimizerConfig(name="muon"))
    mesh = build(settings, WIDE)
    with jax.set_mesh(mesh):
        kept = shardings(abstract_state(config, mesh)), None
        step = jax.jit(functools.partial(train_step, config), out_shardings=kept)
        compiled = step.lower(abstract_state(config, mesh), split_batch(random_batch(ROWS, LENGTH), mesh)).compile()
        state = initial_state(config, mesh) if settings.expert == 8 else None
    collectives = {}
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        for shape in re.findall(r"f32\[([\d,]+)\]", results):
            collectives.setdefault(kind, set()).add(tuple(map(int, shape.split(","))))
    return state, collectives


def what_travels():
    def tokens_gathered(collectives):
        return {shape for shape in collectives["all-gather"] if math.prod(shape) % LENGTH == 0}

    def experts_moved(collectives):
        return {shape for shapes in collectives.values() for shape in shapes if len(shape) == 3 and 48 in shape}

    state, collectives = compiled_step(MeshConfig(expert=8))
    stacks = [array for array in jax.tree.leaves(state) if array.ndim == 3]
    assert len(stacks) == 6  # Three matrices, and Muon's momentum for each.
    for stack in stacks:
        assert [shard.data.nbytes for shard in stack.addressable_shards] == [stack.nbytes // 8] * 8
        assert len({shard.index[0].start for shard in stack.addressable_shards}) == 8
    assert all(shape[0] == 1 for shape in experts_moved(collectives))
    assert collectives["all-gather"] == {(ROWS * LENGTH, 32), (ROWS * LENGTH, 2)}
    assert not collectives.keys() & {"all-to-all", "collective-permute"}

    _, collectives = compiled_step(MeshConfig(fsdp=8))
    assert {(8, 48, 32), (8, 32, 48), (32, 32), (50, 32)} <= collectives["all-gather"]
    assert not tokens_gathered(collectives)

    _, collectives = compiled_step(MeshConfig(data=8))
    assert collectives["all-gather"] == {(8, 48, 32), (8, 32, 48)}  # Each copy orthogonalises one expert.

    _, collectives = compiled_step(MIXED)
    assert {shape[0] for shape in experts_moved(collectives)} == {4}
    assert tokens_gathered(collectives) == {(2 * LENGTH, 32), (2 * LENGTH, 2)}


@pytest.mark.slow
def test_experts_stay_on_their_devices_and_fsdp_gathers_weights_not_tokens(capfd):
    on_devices(8, what_travels)
    assert "rematerialization" not in capfd.readouterr().err


def score_and_sample(folder):
    model = octavo.load(folder)
    gate = model.variables["params"]["layer_0"]["experts"]["gate"]
    share = gate.addressable_shards[0].data.size / gate.size
    loss = octavo.evaluate(model, "validation", batch_size=1)["validation"].loss
    return share, loss, model.sample("ba", max_tokens=8, temperature=0).samples


@pytest.mark.slow
def test_eval_and_sample_split_the_weights_on_an_awkward_number_of_devices(moe_run):
    _, expected_loss, expected_samples = score_and_sample(moe_run.run.folder)
    share, loss, samples = on_devices(6, score_and_sample, str(moe_run.run.folder))
    assert (share, loss, samples) == (1 / 4, pytest.approx(expected_loss, abs=1e-5), expected_samples)


@pytest.mark.parametrize(
    ("model", "hosts", "devices", "sizes"),
    [
        (TINY, 1, 3, (1, 1, 2)),
        (TINY, 1, 16, (1, 2, 8)),
        (TINY, 2, 3, (1, 1, 4)),
        (tiny(dim=24), 1, 6, (1, 3, 2)),
        (tiny(num_experts=1), 1, 7, (1, 4, 1)),
        (MLPConfig(vocab_size=5), 1, 3, (3, 1, 1)),
    ],
)
def test_inference_idles_devices_only_to_split_further(model, hosts, devices, sizes, monkeypatch):
    monkeypatch.setattr("jax.process_count", lambda: hosts)
    monkeypatch.setattr("jax.local_devices", lambda host=0: [host] * devices)
    monkeypatch.setattr("lm_core.placement.arrange", lambda used, sizes: (used, sizes))
    used, chosen = inference_mesh(dataclasses.replace(model, dtype="float32"))
    assert chosen == sizes
    assert np.bincount(used).tolist() == [math.prod(sizes) // hosts] * hosts


@pytest.mark.parametrize(
    ("settings", "devices", "sizes"),
    [
        (MeshConfig(), 1, (1, 1, 1)),
        (MeshConfig(), 4, (1, 1, 4)),
        (MeshConfig(), 48, (3, 2, 8)),
        (MeshConfig(expert=1), 8, (1, 8, 1)),
        (MeshConfig(data=2), 8, (2, 1, 4)),
    ],
)
def test_unset_axes_take_the_devices_that_are_left(settings, devices, sizes):
    assert settings.sizes(TINY, devices) == sizes


def test_by_default_no_more_than_eight_devices_exchange_tokens():
    assert MeshConfig().sizes(tiny(num_experts=64), 32) == (1, 4, 8)
    assert MeshConfig(data=1, fsdp=1).sizes(tiny(num_experts=64), 32) == (1, 1, 32)


def test_a_model_that_splits_nothing_is_data_parallel():
    assert MeshConfig().sizes(MLPConfig(vocab_size=5), 8) == (8, 1, 1)


def test_a_size_that_does_not_divide_is_refused_with_those_that_would():
    with pytest.raises(UserError, match=r"mesh.expert=3 .* \[1, 2, 4, 8\]"):
        MeshConfig(expert=3).sizes(TINY, 6)
    with pytest.raises(UserError, match=r"multiply to 6, so each is one of \[1, 2, 3, 6\]"):
        MeshConfig(expert=4).sizes(TINY, 6)
