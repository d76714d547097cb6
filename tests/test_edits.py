"""Researchers edit Octavo's own source. Each test makes one such edit in a copy, and runs commands in it."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import octavo
from lm_core.runs.folder import read_metrics
from moe_lm.attention import Attention
from moe_lm.huggingface.known_answers import ANSWERS, difference_from_transformers
from tests.helpers import ROOT, StopAt, moe_config, tiny
from tests.known_answers import ask_transformers

RELU = "moe_lm/experts/interface.py", "jax.nn.silu(gate)", "jax.nn.relu(gate) ** 2"
QK_NORM = (
    "moe_lm/attention/interface.py",
    "return queries.reshape(shape), keys.reshape(shape),",
    'return layer.norm("q_norm", queries.reshape(shape)), layer.norm("k_norm", keys.reshape(shape)),',
)
SOFT_CAP = (
    "lm_core/model.py",
    "logits = matmul(features, self.weight, jnp.float32)",
    "logits = 2 * jnp.tanh(matmul(features, self.weight, jnp.float32) / 2)",
)
LAST_LAYER = (
    "moe_lm/block.py",
    "forward(self, x, inputs, mode))",
    'forward(self, x, inputs, mode)) + (self.name == "layer_2")',
)
PEEK = (
    "moe_lm/routers/top_k.py",
    "        return self.choose(logits,",
    "        logits += jnp.roll(inputs.tokens, -1, 1)[..., None] * logits\n        return self.choose(logits,",
)
ROUTER_LOSS = "moe_lm/routers/top_k.py", "* balance +", "* 2 * balance +"
SMOOTHED = "lm_core/backend/cross_entropy.py", "(normaliser - chosen)", "(normaliser - 0.9 * chosen)"
COMMENT = "moe_lm/model.py", "        config = self.config\n", "        config = self.config  # A comment.\n\n"

COMMANDS = """
import contextlib, io, json, sys
from octavo.commands import main
results = []
for command in json.loads(sys.argv[1]):
    sys.argv, status = ["octavo", *command], 0
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(err := io.StringIO()):
        try:
            main()
        except SystemExit as exit_:
            status = exit_.code
    results.append([status, out.getvalue(), err.getvalue()])
print(json.dumps(results))
"""


@pytest.fixture
def after(text_file, tmp_path):
    """Returns each command's exit status, output and errors. `config.py` is the config of `moe_run`."""

    def run(edit, *commands):
        for package in ("lm_core", "mlp_lm", "moe_lm", "octavo"):
            shutil.copytree(ROOT / package, tmp_path / package)
        file, old, new = edit
        text = (tmp_path / file).read_text()
        assert text.count(old) == 1
        (tmp_path / file).write_text(text.replace(old, new))
        stored = moe_config(text_file).to_json()
        (tmp_path / "config.py").write_text(
            f"import octavo\nget_config = lambda: octavo.Config.from_json({stored!r})\n"
        )
        arguments = [sys.executable, "-c", COMMANDS, json.dumps([command.split() for command in commands])]
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
        finished = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout)

    return run


def is_refused(result, *words):
    assert result[0] == 2, result
    return all(word in result[2] for word in words)


@pytest.mark.slow
def test_another_activation(after, moe_run, text_file, tmp_path):
    octavo.train(moe_config(text_file), tmp_path / "stopped", observer=StopAt(5))
    first, exported = moe_run.run.folder, octavo.export(moe_run, tmp_path / "exported")
    scored, resumed, imported, trained, compared, export = after(
        RELU,
        f"eval --model={first}",
        "train --config=config.py --workdir=stopped",
        f"sample --model={exported}",
        "train --config=config.py --config.seed=1 --workdir=second",
        f"compare {first} second --json",
        "export --model=second --out=out",
    )
    made_by = json.loads((first / "config.json").read_text())["code"]["fingerprint"]
    assert is_refused(scored, made_by, RELU[0])
    assert is_refused(resumed, made_by, RELU[0])
    assert is_refused(imported, "no longer computes this model as transformers does")
    assert trained[0] == 0
    assert [list(row["settings"]) for row in json.loads(compared[1])] == [["code"], ["code"]]
    assert RELU[0] in compared[2]
    assert is_refused(export, "transformers would compute another model")
    assert not (tmp_path / "out").exists()
    with pytest.raises(octavo.UserError, match=RELU[0]):
        octavo.load(tmp_path / "second")


@pytest.mark.slow
def test_qk_norm(after, moe_run, tmp_path):
    scored, trained, export = after(
        QK_NORM,
        f"eval --model={moe_run.run.folder}",
        "train --config=config.py --workdir=run",
        "export --model=run --out=out",
    )
    assert is_refused(scored, "k_norm/weight is absent in its checkpoint")
    assert trained[0] == 0
    assert is_refused(export, "no place for layer_0/attention/k_norm")
    with pytest.raises(octavo.UserError, match="absent here"):
        octavo.load(tmp_path / "run")
    assert octavo.compare(tmp_path / "run")[0].total_parameters == moe_run.config.total_parameters + 2 * 4


@pytest.mark.slow
def test_capped_logits(after):
    sample = "sample --model=run --max_tokens=40"
    _, whole, cached, export = after(
        SOFT_CAP,
        "train --config=config.py --workdir=run",
        sample,
        f"{sample} --expert_cache=2",
        "export --model=run --out=out",
    )
    assert whole[:2] == cached[:2]
    assert (whole[0], export[0]) == (0, 2)


@pytest.mark.slow
def test_an_edit_to_one_deep_layer(after):
    train = "train --config=config.py --config.model.num_layers=3 --config.steps=1 --workdir=run"
    assert is_refused(after(LAST_LAYER, train, "export --model=run --out=out")[1], "transformers would compute")


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "words"), [(PEEK, "looks ahead"), (SMOOTHED, "LossTerm")], ids=["peek", "loss"])
def test_an_edit_that_would_give_a_false_number_is_not_trained(after, edit, words, tmp_path):
    assert is_refused(after(edit, "train --config=config.py --workdir=run")[0], words)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "rows"), [(COMMENT, 1), (ROUTER_LOSS, 2)], ids=["comment", "router_loss"])
def test_an_edit_that_keeps_the_model(after, edit, rows, moe_run):
    scored, _, compared, export = after(
        edit,
        f"eval --model={moe_run.run.folder} --split=validation --json",
        "train --config=config.py --config.seed=1 --workdir=second",
        f"compare {moe_run.run.folder} second --json",
        "export --model=second --out=out",
    )
    logged = read_metrics(moe_run.run.folder)[-1]["validation/loss"]
    assert json.loads(scored[1])["validation"]["loss"] == pytest.approx(logged)
    assert (len(json.loads(compared[1])), export[0]) == (rows, 0)


def test_values_shared_between_layers_fail_the_known_answers():
    firsts = []

    class ValueResidual(Attention):
        def project(self, layer, x):
            queries, keys, values = super().project(layer, x)
            firsts[:] = [values] if layer.path[0] == "layer_0" else firsts
            return queries, keys, (values + firsts[0]) / 2

    assert "through layer 1" in difference_from_transformers(tiny(attention=ValueResidual()), 2)


@pytest.mark.parametrize("settings", [{"num_experts": 1, "tie_embeddings": True}, {"top_k": 1}, {"top_k": 3}])
def test_stock_code_gives_the_known_answers(settings):
    assert difference_from_transformers(tiny(**settings), 2) is None


def test_the_known_answers_are_those_of_transformers(tmp_path):
    pytest.importorskip("transformers")
    stored, asked = json.loads(ANSWERS.read_text())["logits"], ask_transformers(tmp_path)["logits"]
    assert stored.keys() == asked.keys()
    for name in stored:
        np.testing.assert_allclose(stored[name], asked[name], atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "status"), [(RELU, 2), (ROUTER_LOSS, 0)], ids=["other", "same"])
def test_a_run_of_format_1_is_checked_by_its_validation_loss(after, edit, status, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "old")
    record = json.loads((run / "config.json").read_text())
    record["config"]["data"]["path"] = str(ROOT / "tests/stored/run-v1.txt")
    (run / "config.json").write_text(json.dumps(record))
    [sampled] = after(edit, "sample --model=old --max_tokens=4")
    assert (sampled[0], "validation loss is off" in sampled[2]) == (status, bool(status))
