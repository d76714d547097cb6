"""A run that cannot fit or cannot learn is refused before its data is read, and epochs are shown."""

import re
import types

import pytest

import octavo
from lm_core.backend import memory
from lm_core.runs.folder import read_metrics, read_record
from lm_core.storage.files import as_folder
from lm_core.training import learning
from octavo import UserError, load_config, sizing
from octavo.config_files import bundled_configs
from tests.helpers import StopAt, mlp_config

NO_DATA = "--config.data.path=nowhere.txt"


@pytest.fixture
def limit(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda size: monkeypatch.setattr(sizing, "device_memory", lambda: size)


@pytest.mark.parametrize("mesh", [[], ["--config.mesh.fsdp=1", "--config.mesh.expert=1"]])
def test_mixtral_is_refused_on_a_small_machine_before_its_data_is_read(command, limit, tmp_path, mesh):
    limit(16e9)
    status, _, errors = command("train", "--config=mixtral_8x7b", *mesh)
    assert status == 2
    assert re.search(r"needs about .* TB of memory per device, .* 16.0 GB. Use a smaller model", errors)
    assert not list(tmp_path.iterdir())


def test_too_large_a_batch_is_refused_and_the_remedy_works(command, limit):
    limit(1e9)
    train = "train", "--config=moe", "--config.batch_size=4096", NO_DATA
    assert "Raise --config.microbatches" in command(*train)[2]
    assert "nowhere.txt" in command(*train, "--config.microbatches=256")[2]


def test_a_vocabulary_that_is_only_a_guess_refuses_nothing(limit):
    limit(1e9)
    sizing.require_fit(load_config("moe", {"data.vocab_size": 2**21}))
    with pytest.raises(UserError, match="needs about"):
        sizing.require_fit(load_config("moe", {"model.vocab_size": 2**21}))


def test_the_gpu_config_fits_the_card_that_it_names(limit):
    limit(12e9)
    sizing.require_fit(load_config("gpu", {"model.vocab_size": 32_000}))


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {}, 72),
        ("0::/job/step", {"job/memory.max": 4, "job/step/memory.max": "max", "job/memory.swap.max": 0}, 4),
        ("0::/not/mounted/here", {"memory.max": 5}, 13),
        ("4:memory:/a\n1:cpu:/b", {"memory/a/memory.limit_in_bytes": 6, "memory/a/memory.memsw.limit_in_bytes": 7}, 7),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 72),
    ],
)
def test_the_limit_is_the_lowest_of_the_machine_and_its_control_groups(tmp_path, monkeypatch, groups, files, expected):
    for name, content in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=64))
    monkeypatch.setattr("psutil.swap_memory", lambda: types.SimpleNamespace(total=8))
    assert memory.machine_memory() == expected


@pytest.mark.parametrize(("stats", "expected"), [({"bytes_limit": 12}, 12), (None, float("inf"))])
def test_an_accelerator_gives_its_own_limit(monkeypatch, stats, expected):
    gpu = types.SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)
    monkeypatch.setattr(memory, "whole_devices", lambda: [gpu, gpu])
    assert memory.device_memory() == expected


@pytest.mark.parametrize("name", bundled_configs())
def test_every_bundled_config_can_learn_and_sgd_needs_a_rate_of_its_own(name):
    learning.require_learning(load_config(name))
    learning.require_learning(load_config(name, {"optimizer.name": "adamw"}))
    if load_config(name).optimizer.name != "sgd":
        with pytest.raises(UserError, match="SGD would learn almost nothing"):
            learning.require_learning(load_config(name, {"optimizer.name": "sgd"}))


def test_another_optimizer_by_flag_or_sweep_says_what_to_set(command, tmp_path):
    flags = "--config=moe", f"--workdir={tmp_path}", NO_DATA
    status, _, errors = command("train", *flags, "--config.optimizer.name=sgd")
    assert status == 2
    advice = re.findall(r"--config\.\S+\d", errors)
    assert "nowhere.txt" in command("train", *flags, "--config.optimizer.name=sgd", *advice)[2]
    [advice] = re.findall(r"--config\.optimizer\S+\d", command("train", *flags, "--config.optimizer.name=adamw")[2])
    assert "tuned for Muon" not in command("train", *flags, "--config.optimizer.name=adamw", advice)[2]
    assert "its own rate" in command("sweep", *flags, "--grid=optimizer.name=sgd,muon")[2]
    assert "learning_rate is 0" in command("train", *flags, "--config.optimizer.learning_rate=0")[2]


def test_a_run_that_has_started_resumes_whatever_its_rate(names_file, tmp_path, monkeypatch):
    config = mlp_config(names_file, {"optimizer.name": "sgd", "optimizer.learning_rate": 1e-3})
    with monkeypatch.context() as earlier:
        earlier.setattr(learning, "SMALL_SGD_STEP", 0)
        octavo.train(config, tmp_path, observer=StopAt(10))
    assert read_metrics(octavo.train(config, tmp_path).run.folder)[-1]["step"] == 30


def test_epochs_are_shown_and_logged_and_the_end_names_a_better_step(command, names_file, tmp_path):
    overfit = {"steps": 600, "eval_every": 50, "checkpoint_every": 100, "model.dropout": 0, "model.hidden_dim": 64}
    (tmp_path / "mine.py").write_text(
        f"from tests.helpers import mlp_config\ndef get_config(): return mlp_config({str(names_file)!r}, {overfit})"
    )
    errors = command("train", f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}/run")[2]
    records = read_metrics(folder := as_folder(tmp_path / "run"))
    epochs = 600 * 64 / read_record(folder)["corpus_tokens"]["train"]
    assert records[-1]["train/epochs"] == pytest.approx(epochs)
    assert f"{epochs:.2f} epochs" in errors
    assert f"epoch {epochs:.2f}" in errors
    loss, step = min((r["validation/loss"], r["step"]) for r in records if "validation/loss" in r)
    assert f"Step {step} is better than the last step by {records[-1]['validation/loss'] - loss:.3f}" in errors
    assert "--step=best" in errors


def test_each_source_of_a_mixture_has_its_own_epochs(names_file):
    def source(tokens, weight):
        return types.SimpleNamespace(weight=weight, splits={"train": types.SimpleNamespace(stream=range(tokens))})

    corpus = types.SimpleNamespace(sources={"small": source(16, 1), "large": source(960, 3)})
    assert learning.epochs(mlp_config(names_file), corpus, 10) == {"small": 10, "large": 0.5}
