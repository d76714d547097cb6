"""A CPU that trains as two devices. Each function that `on_devices` calls runs in a process of its own."""

from unittest import mock

import jax
import pytest

import octavo
from lm_core.backend import devices, halves
from lm_core.runs.folder import read_metrics
from octavo.config_files import override
from octavo.training import checked_plan as plan
from tests.helpers import StopAt, assert_close, assert_identical, mlp_config, moe_config, on_devices

UNCHOSEN = -1


def halve():
    mock.patch.object(devices, "cores", return_value=2).start()
    octavo.speed_up()


def train_in_halves(text_file, folder, copied_weights, expected_mesh):
    halve()
    halves.MIN_FLOPS, halves.COPIED_WEIGHTS_PER_TOKEN = 0, copied_weights
    settings = {"steps": 10, "optimizer.name": "muon", "optimizer.muon_iterations": 3, "sample_every": 10}
    config = moe_config(text_file, settings)
    assert tuple(plan(config, folder / "halves").mesh.shape.values()) == expected_mesh
    halved = octavo.train(config, folder / "halves")
    whole = octavo.train(override(config, {"mesh.data": 1}), folder / "whole")
    assert_close(halved.variables, whole.variables, 1e-3)
    ours, theirs = (read_metrics(model.run.folder)[-1] for model in (halved, whole))
    assert ours["validation/loss"] == pytest.approx(theirs["validation/loss"], abs=1e-4)
    assert ours["mfu"] / ours["tokens_per_second"] == pytest.approx(theirs["mfu"] / theirs["tokens_per_second"])
    assert halved.mesh.size == octavo.load(folder / "halves").mesh.size == 1
    assert halved.sample("ba", temperature=0, max_tokens=4).samples[0].token_ids

    octavo.train(config, folder / "resumed", observer=StopAt(5))
    assert_identical(octavo.train(config, folder / "resumed").variables, halved.variables)
    octavo.train(override(config, {"mesh.data": 1}), folder / "moved", observer=StopAt(5))
    assert_close(octavo.train(config, folder / "moved").variables, whole.variables, 1e-3)


@pytest.mark.parametrize(("copied_weights", "mesh"), [(1000, (2, 1, 1)), (0, (1, 2, 1))], ids=["data", "fsdp"])
@pytest.mark.slow
def test_halves_train_as_one_device_does_and_resume_bit_for_bit(text_file, tmp_path, copied_weights, mesh):
    on_devices(UNCHOSEN, train_in_halves, text_file, tmp_path, copied_weights, mesh)


def train_others_in_halves(text_file, names_file, parent, folder):
    halve()
    halves.MIN_FLOPS = 0
    child = moe_config(text_file, {"init_from": parent, "microbatches": 2, "steps": 5})
    for name, config in {"child": child, "mlp": mlp_config(names_file, {"steps": 5})}.items():
        assert plan(config, folder / name).mesh.size == 2
        whole = octavo.train(override(config, {"mesh.data": 1}), folder / f"whole-{name}")
        assert_close(octavo.train(config, folder / name).variables, whole.variables, 1e-3)


@pytest.mark.slow
def test_an_mlp_and_a_child_with_microbatches_train_in_halves(text_file, names_file, moe_run, tmp_path):
    on_devices(UNCHOSEN, train_others_in_halves, text_file, names_file, str(moe_run.run.folder), tmp_path)


def meshes(text_file, folder, changes):
    halve()
    config = moe_config(text_file, {"model.dim": 64, "batch_size": 16, "data.seq_len": 64})
    planned = [tuple(plan(override(config, change), folder).mesh.shape.values()) for change in changes]
    return planned, octavo.dry_run(config).notes, jax.device_count()


def test_only_a_step_that_divides_and_gains_is_halved(text_file, tmp_path):
    expected = [
        ({}, (2, 1, 1)),
        ({"model.expert_dim": 1024}, (1, 2, 1)),
        ({"model.expert_dim": 1025}, (1, 1, 1)),
        ({"model.expert_dim": 65_536}, (1, 1, 1)),
        ({"batch_size": 15}, (1, 1, 1)),
        ({"batch_size": 30, "microbatches": 2}, (1, 1, 1)),
        ({"batch_size": 2}, (1, 1, 1)),
        ({"mesh.expert": 1}, (1, 1, 1)),
    ]
    planned, notes, count = on_devices(UNCHOSEN, meshes, text_file, tmp_path, [change for change, _ in expected])
    assert planned == [mesh for _, mesh in expected]
    assert count == 2
    assert "trains as two devices" in notes[-1]


@pytest.mark.parametrize("count", [1, 2])
def test_a_chosen_number_of_devices_stands(text_file, tmp_path, count):
    planned, _, found = on_devices(count, meshes, text_file, tmp_path, [{}])
    assert (planned, found) == ([(1, 1, count)], count)
