import json

import pytest

import octavo
from octavo.commands.flags import parse
from octavo.commands.train import Flags
from tests.helpers import run_python


@pytest.mark.slow
def test_the_scripts_train_and_evaluate_with_no_network(tmp_path):
    flags = [
        "--config.steps=4",
        "--config.model.num_layers=1",
        "--config.data.tokenizer=byte",
        "--config.eval_tokens=128",
    ]
    trained = run_python("train.py", "--config=configs/moe.py", *flags, f"--workdir={tmp_path}/run")
    assert trained.returncode == 0, trained.stderr
    assert "step 4/4" in trained.stderr
    assert f"octavo sample --model={tmp_path}/run" in trained.stderr
    (tmp_path / "a.py").write_text("import os\n")
    scored = run_python("eval.py", f"--model={tmp_path}/run", f"--data={tmp_path}/a.py", "--json")
    assert json.loads(scored.stdout)["data"]["tokens"] == 10


def test_the_same_command_again_finds_the_run_finished(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("train", "--config=mlp", "--config.steps=3")[0] == 0
    assert (tmp_path / "runs/mlp/config.json").exists()
    assert "finished its 3 steps" in command("train", "--config", "mlp", "--config.steps=3")[2]


def test_eval_and_sample_print_what_the_api_returns(command, mlp_run):
    model = f"--model={mlp_run.run.folder}"
    score = octavo.evaluate(mlp_run, "test")["test"]
    assert json.loads(command("eval", model, "--split=test", "--json")[1]) == {"test": score.to_json()}
    assert f"{score.loss:.4f}" in command("eval", model)[1]

    flags = ["--prompt=ba", "--num_samples=3", "--top_k=5", "--top_p=0.9", "--seed=4"]
    samples = mlp_run.sample("ba", 3, top_k=5, top_p=0.9, seed=4).samples
    assert json.loads(command("sample", model, *flags, "--json")[1])["samples"] == [s._asdict() for s in samples]
    assert command("sample", model, *flags)[1].split() == ["ba" + sample.text for sample in samples]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "--config=FILE"),
        (["train", "--config=makmore"], "Did you mean 'makemore'"),
        (["train", "--config=moe", "--config.model.topk=1"], "config.model.top_k"),
        (["train", "--config=moe", "--config.model.top_k=9"], "cannot exceed"),
        (["train", "--config=moe", "--config.data.path=[bold]nowhere.txt"], "[bold]nowhere.txt"),
        (["sample", "--model=nowhere"], "nowhere"),
        (["sample", "--model=nowhere", "--seq_len=9"], "--seq_len"),
        (["eval", "--model=nowhere", "--format=csv"], "say how to read --data"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(command, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, errors = command(*arguments)
    assert (status, output) == (2, "")
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_divergence_exits_with_1(command, tmp_path):
    flags = ["--config.optimizer.learning_rate=1e38", "--config.steps=50"]
    status, _, errors = command("train", "--config=mlp", *flags, f"--workdir={tmp_path}")
    assert status == 1
    assert "diverged at step" in errors


def test_importing_every_module_leaves_the_back_end_alone():
    script = """
import importlib, pkgutil, jax
for package in ("lm_core", "mlp_lm", "moe_lm", "octavo"):
    for module in pkgutil.walk_packages([package], package + "."):
        if module.name not in ("octavo.lm_eval", "octavo.sweeps.adaptive"):  # These need their extras.
            importlib.import_module(module.name)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once the back end has started.
print(jax.device_count())
"""
    result = run_python("-c", script)
    assert result.stdout == "3\n", result.stderr


@pytest.mark.parametrize(
    ("arguments", "overrides"),
    [
        (["--config.model.remat", "--config.steps=5"], {"model.remat": True, "steps": 5}),
        (["--config.model.remat=true", "--config.model.tie_embeddings", "False"], {"model.remat": True}),
        (["--config.optimizer.boundaries=0.5,0.7"], {"optimizer.boundaries": (0.5, 0.7)}),
        (["--config.optimizer.boundaries", "0.5", "0.7"], {"optimizer.boundaries": (0.5, 0.7)}),
        (["--config.optimizer.clip_norm=None"], {"optimizer.clip_norm": None}),
    ],
)
def test_overrides_as_people_type_them(arguments, overrides):
    default = Flags(config=octavo.load_config("moe"), workdir="")
    assert parse(Flags, "train", arguments, default).config == octavo.load_config("moe", overrides)
