"""`octavo check`: the examples keep every contract, and each check fails on a part that is broken on purpose."""

import itertools
import json
import logging
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
import pytest

import octavo
from lm_core.mesh import ROWS, on_each_device
from moe_lm import Block
from moe_lm.experts import Expert
from moe_lm.routers import TopK
from octavo import UserError
from tests.helpers import ROOT, moe_config, on_devices, run_python

part = dataclass(frozen=True, kw_only=True)
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "def get_config" in path.read_text()]


@part
class Peeking(TopK):
    def route(self, layer, x, inputs, mode):
        logits = self.logits(layer, x) + 9 * jax.nn.one_hot(jnp.roll(inputs.tokens, -1, 1) % 8, 8)
        return self.choose(logits, layer.top_k, inputs, ranking=logits)


CALLS = itertools.count()


@part
class Broken(Block):
    how: str

    def forward(self, layer, x, inputs, mode):
        # Behind a gate that starts shut, where fresh weights would show nothing.
        return x + layer.param("gate", jax.nn.initializers.zeros, ()) * getattr(self, self.how)(layer, x, inputs, mode)

    def ahead(self, layer, x, inputs, mode):
        return jnp.roll(x, -1, axis=1)

    def ahead_in_training(self, layer, x, inputs, mode):
        return jnp.roll(x, -1, axis=1) if mode.training else x

    def far_ahead(self, layer, x, inputs, mode):
        return jnp.where(jnp.arange(x.shape[1])[None, :, None] + 30 < x.shape[1], jnp.roll(x, -30, axis=1), 0)

    def ahead_later(self, layer, x, inputs, mode):
        steps = layer.variable("state", "steps", jnp.zeros, ())
        if mode.training:
            steps.value += 1
        return jnp.where(steps.value > 3, jnp.roll(x, -1, axis=1), x)

    def across_documents(self, layer, x, inputs, mode):
        return jnp.cumsum(x, axis=1)

    def across_rows(self, layer, x, inputs, mode):
        return jnp.roll(x, 1, axis=0)

    def without_a_cache(self, layer, x, inputs, mode):
        return jnp.where(inputs.positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0)

    def unused_parameter(self, layer, x, inputs, mode):
        layer.linear("idle", x, 4)
        return x

    def per_device(self, layer, x, inputs, mode):
        return on_each_device(lambda x: x * len(x), ROWS)(x)

    def python_state(self, layer, x, inputs, mode):
        return x * next(CALLS)

    def crash(self, layer, x, inputs, mode):
        return x if not mode.decode_length else x.no_such_thing


@part
class Normalising(Expert):
    def activate(self, up):
        return jax.nn.softmax(up)


def config_with(**model):
    return moe_config("unused", {f"model.{name}": value for name, value in model.items()})


def finding(how, contract):
    return octavo.check(config_with(block=Broken(how=how)), [contract])[0]


@pytest.mark.parametrize(
    ("how", "broken", "detail", "kept"),
    [
        ("ahead", "look-ahead", "changing later tokens", "rows"),
        ("ahead_in_training", "look-ahead", "in training", "decoding"),
        ("across_documents", "documents", "changing one document", "look-ahead"),
        ("across_rows", "rows", "other rows", "look-ahead"),
        ("without_a_cache", "decoding", "decoded from the cache", "documents"),
        ("unused_parameter", "gradients", "layer_0/idle/weight got no gradient", "resume"),
        ("python_state", "resume", "other bits", "gradients"),
        ("crash", "decoding", "test_check.py, line", "look-ahead"),
    ],
)
def test_each_check_fails_on_its_own_fault(how, broken, detail, kept):
    result = finding(how, broken)
    assert (result.status, detail in result.detail) == ("broken", True), result
    assert finding(how, kept).status == "kept"


def test_a_formula_that_mixes_hidden_units_is_refused():
    [result] = octavo.check(config_with(expert=Normalising()), ["kernels"])
    assert (result.status, "elementwise" in result.detail) == ("broken", True)


def mesh_findings():
    return [finding(how, "meshes") for how in ("per_device", "across_rows")]


def test_a_part_that_depends_on_its_device_breaks_meshes():
    broken, kept = on_devices(2, mesh_findings)
    assert (broken.status, "gradient" in broken.detail, kept.status) == ("broken", True, "kept")
    assert finding("per_device", "meshes").status == "not checked"


def test_train_refuses_a_router_that_reads_the_next_token(text_file, tmp_path):
    with pytest.raises(UserError, match="looks ahead"):
        octavo.train(moe_config(text_file, {"model.router": Peeking()}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_leak_that_needs_long_rows_is_found():
    config = moe_config("unused", {"model.block": Broken(how="far_ahead"), "data.seq_len": 64})
    assert "from position 32 on" in octavo.check(config, ["look-ahead"])[0].detail


def test_a_leak_that_training_opens_stops_the_run_before_it_reports_a_loss(text_file, tmp_path):
    with pytest.raises(UserError, match="looks ahead at step 10"):
        octavo.train(moe_config(text_file, {"model.block": Broken(how="ahead_later")}), tmp_path)
    assert "validation" not in (tmp_path / "metrics.jsonl").read_text()


def test_an_optimizer_with_two_minus_signs_breaks_descent():
    class Lion(octavo.OptimizerConfig):
        def direction(self, roles):
            return optax.lion(self.learning_rate)

    wrong, right = (octavo.check(moe_config("unused", x), ["descent"])[0] for x in ({"optimizer": Lion()}, {}))
    assert (wrong.status, right.status) == ("broken", "kept")


def test_a_misspelt_method_is_refused():
    class Typo(Block):
        def foward(self, layer, x, inputs, mode):
            return x

    with pytest.raises(UserError, match=r"Typo.foward overrides nothing.*'forward'"):
        Typo()


def test_a_model_that_reads_across_documents_may_train_with_a_warning(text_file, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("octavo"), "handlers", [caplog.handler])
    octavo.Experiment(moe_config(text_file, {"model.block": Broken(how="across_documents")}))
    assert "changing one document" in caplog.text


def test_a_part_without_a_cache_trains_without_samples_and_is_refused_them(text_file, tmp_path):
    config = moe_config(text_file, {"model.block": Broken(how="without_a_cache"), "steps": 1, "sample_every": 1})
    model = octavo.train(config, tmp_path)
    assert "samples" not in (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(UserError, match=r'cannot sample.*"cache" collection'):
        model.sample()


@pytest.mark.slow
def test_a_model_that_mixes_rows_opens_under_its_own_code(text_file, tmp_path):
    model = octavo.train(moe_config(text_file, {"model.block": Broken(how="across_rows")}), tmp_path)
    assert octavo.load(tmp_path).config == model.config


def test_the_command_exits_with_2_and_names_the_contract(command, tmp_path):
    (tmp_path / "broken.py").write_text(
        "from tests.test_check import *\ndef get_config():\n    return config_with(block=Broken(how='across_rows'))\n"
    )
    status, output, errors = command("check", f"--config={tmp_path}/broken.py", "--json")
    assert (status, [x["contract"] for x in json.loads(output) if x["status"] == "broken"]) == (2, ["rows", "decoding"])
    assert "rows: changing other rows" in errors


@pytest.mark.slow
@pytest.mark.parametrize("config", [*EXAMPLES, "moe", "mlp"], ids=lambda path: getattr(path, "stem", path))
def test_every_example_keeps_every_contract(config):
    checked = run_python("-m", "octavo", "check", f"--config={config}", "--json")
    assert checked.returncode == 0, checked.stderr
    assert {result["status"] for result in json.loads(checked.stdout)} == {"kept"}
