import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import octavo
from lm_core.backend.hardware import peak_flops
from lm_core.runs.checkpoints import saved_steps
from lm_core.runs.folder import read_metrics
from lm_core.storage.files import as_folder
from lm_core.training import chunks
from moe_lm.routers import TopK
from tests.helpers import StopAt, assert_identical, mlp_config, moe_config


def curves(folder):
    """What was logged, without what depends on the clock."""
    timed = ("time", "tokens_per_second", "mfu")
    return [{k: v for k, v in record.items() if k not in timed} for record in read_metrics(as_folder(folder))]


def test_both_models_learn(mlp_run, moe_run):
    for model in (mlp_run, moe_run):
        assert octavo.evaluate(model, "validation")["validation"].loss < 0.85 * np.log(model.tokenizer.vocab_size)


def test_tensorboard_reads_back_every_logged_scalar(moe_run):
    events, records = EventAccumulator(str(moe_run.run.folder)).Reload(), read_metrics(moe_run.run.folder)
    assert [record["step"] for record in records] == [5, 10, 15, 20, 25, 30]
    assert np.shape(records[0]["experts/load"]) == (1, 8)
    assert records[-1]["tokens"] == 30 * 8 * 16
    for tag in (
        *("train/loss", "validation/loss", "train/learning_rate", "train/gradient_norm", "tokens_per_second"),
        *("router/balance_loss", "router/z_loss", "experts/max_load"),
    ):
        expected = {record["step"]: record[tag] for record in records if tag in record}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)


def test_a_run_resumed_twice_equals_an_unbroken_one_bit_for_bit(moe_run, text_file, tmp_path):
    assert 0.9 * len(text_file.read_text()) < 30 * 8 * 16, "the run must cross an epoch's end"
    for stop in (10, 20, 30):
        model = octavo.train(moe_config(text_file), tmp_path, observer=StopAt(stop))
        assert saved_steps(model.run.folder)[-1] == stop
    assert_identical(model.variables, moe_run.variables)
    assert curves(model.run.folder) == curves(moe_run.run.folder)


def test_neither_logging_nor_chunk_length_changes_the_weights(moe_run, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SECONDS", 0)
    model = octavo.train(moe_config(text_file, {"log_every": 1000, "eval_every": 7}), tmp_path)
    assert_identical(model.variables, moe_run.variables)


def test_steps_logged_after_the_checkpoint_are_shown_once_even_by_an_open_tensorboard(mlp_run, names_file, tmp_path):
    folder = shutil.copytree(mlp_run.run.folder, tmp_path / "run")
    left_open = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    shutil.rmtree(folder / "checkpoints" / "30")
    octavo.train(mlp_config(names_file), folder)
    assert curves(folder) == curves(mlp_run.run.folder)
    for events in (left_open.Reload(), plugin_event_accumulator.EventAccumulator(str(folder)).Reload()):
        assert [event.step for event in events.Tensors("train/loss")] == [5, 10, 15, 20, 25, 30]
        assert events.Tensors("train/loss")[-1].wall_time == read_metrics(as_folder(folder))[-1]["time"]


def test_the_best_and_the_newest_survive_a_rising_validation_loss(names_file, tmp_path):
    overfit = {"steps": 600, "eval_every": 50, "checkpoint_every": 100, "model.dropout": 0, "model.hidden_dim": 64}
    folder = octavo.train(mlp_config(names_file, overfit), tmp_path).run.folder
    best_loss, best = min((r["validation/loss"], r["step"]) for r in read_metrics(folder) if "validation/loss" in r)
    assert saved_steps(folder) == [best, 500, 600]
    assert octavo.evaluate(octavo.load(folder, step="best"), "validation")["validation"].loss == pytest.approx(
        best_loss
    )


@dataclass(frozen=True, kw_only=True)
class FailsAtStepSeven(TopK):
    def route(self, layer, x, inputs, mode):
        calls = layer.variable("state", "calls", lambda: np.int32(0))
        if mode.training:
            calls.value += 1
        routing = super().route(layer, x, inputs, mode)
        return routing._replace(weights=routing.weights * ((calls.value - 7) / (calls.value - 7)))


def test_a_nan_stops_the_run_at_its_step_and_is_never_saved(text_file, tmp_path):
    with pytest.raises(octavo.Diverged, match="step 7:"):
        octavo.train(moe_config(text_file, {"model.router": FailsAtStepSeven(), "checkpoint_every": 5}), tmp_path)
    assert saved_steps(as_folder(tmp_path)) == [5]
    assert np.isfinite(octavo.evaluate(tmp_path, "test")["test"].loss)


def test_a_tokenizer_with_two_ids_swapped_is_refused(mlp_run, names_file, tmp_path):
    folder = shutil.copytree(mlp_run.run.folder, tmp_path / "run")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(octavo.UserError, match="not the tokenizer"):
        octavo.evaluate(folder)
    with pytest.raises(octavo.UserError, match="not the tokenizer"):
        octavo.train(mlp_config(names_file), folder)


def test_samples_embeddings_and_a_trace_are_written_and_change_no_weight(mlp_run, names_file, tmp_path):
    model = octavo.train(mlp_config(names_file, {"sample_every": 20, "profile_step": 7}), tmp_path)
    assert_identical(model.variables, mlp_run.variables)
    records = read_metrics(model.run.folder)
    assert [record["step"] for record in records if "samples" in record] == [20, 30]
    drawn = model.sample(num_samples=8, max_tokens=32, temperature=0.8).samples
    assert records[-1]["samples"] == [sample.text for sample in drawn]
    flops = records[-1]["tokens_per_second"] * model.config.flops_per_token(1)
    assert records[-1]["mfu"] == pytest.approx(flops / peak_flops("float32"))
    vectors = np.loadtxt(tmp_path / "projector/vectors.tsv")
    np.testing.assert_allclose(vectors, model.variables["params"]["embedding"], rtol=1e-3)
    assert (tmp_path / "projector/tokens.tsv").read_text().split()[:3] == ["<|endoftext|>", "a", "b"]
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))
