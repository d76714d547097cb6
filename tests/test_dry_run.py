"""Sizes from shapes alone, and a device's peak."""

import functools
import json

import jax
import pytest

from lm_core.backend import hardware
from lm_core.backend.compiler import batch_options
from lm_core.data.tokenizer import character_tokenizer
from lm_core.training.state import abstract_state
from lm_core.training.step import train_step
from octavo import UserError, load_config
from octavo.sizing import dry_run
from tests.helpers import random_batch


def test_mixtral_has_its_published_size_and_needs_no_data(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, _ = command("train", "--config=mixtral_8x7b", "--dry_run", "--json")
    sizes = json.loads(output)
    assert (status, sizes["total_parameters"], sizes["active_parameters"]) == (0, 46_702_792_704, 12_879_925_248)
    assert sizes["mesh"] == {"data": 1, "fsdp": 16, "expert": 8}
    experts, norms = 32 * 8 * 3 * 4096 * 14_336, 65 * 4096
    assert sizes["memory"]["weights"] == 4 * (experts // 128 + (46_702_792_704 - experts - norms) // 16 + norms)
    assert sizes["bytes_per_device"] == sum(sizes["memory"].values()) < 95e9
    # Six operations a weight, without the embedding and the norms, and 2,048.5 keys for the mean query.
    assert sizes["flops_per_token"] == 6 * (12_879_925_248 - 32_000 * 4096 - norms + 32 * 2 * 4096 * 2048.5)
    assert "46,702,792,704" in command("train", "--config=mixtral_8x7b", "--dry_run")[1]
    assert not list(tmp_path.iterdir())


def test_memory_is_what_the_compiler_plans():
    model = {"model.vocab_size": 1024, "model.num_layers": 2, "model.dtype": "float32"}
    config = load_config("moe", model | {"optimizer.name": "adamw"})
    state = abstract_state(config, config.mesh.build(config.model))
    step = jax.jit(functools.partial(train_step, config), donate_argnums=0)
    planned = step.lower(state, random_batch(16, 128)).compile(batch_options()).memory_analysis()
    memory = dry_run(config).memory
    assert memory["weights"] + memory["optimizer"] == pytest.approx(planned.alias_size_in_bytes, abs=16)
    assert 0.5 < (memory["gradients"] + memory["activations"]) / planned.temp_size_in_bytes < 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_remat_and_microbatches_shrink_the_activations(dtype):
    plain, remat, halves = (
        dry_run(load_config("gpu", {"model.dtype": dtype} | overrides)).memory["activations"]
        for overrides in ({}, {"model.remat": True}, {"microbatches": 128})
    )
    # Half the tokens need a little over half the room, since the head and its gradient do not shrink.
    assert remat < 0.5 * plain < halves < 0.7 * plain


def test_a_mesh_that_is_not_here_is_sized_or_refused():
    sizes = dry_run(load_config("moe", {"mesh.data": 4, "mesh.expert": 8}))
    assert sizes.mesh == {"data": 4, "fsdp": 1, "expert": 8}
    assert "32 accelerators" in sizes.notes[0]
    assert "batch_size=16 must be a multiple of 32" in sizes.notes[1]
    assert dry_run("moe", devices=16).mesh == {"data": 1, "fsdp": 2, "expert": 8}
    with pytest.raises(UserError, match=r"\[1, 2, 4, 8\]"):
        dry_run(load_config("moe", {"mesh.expert": 3}))


def test_the_vocabulary_is_worked_out_or_said_to_be_assumed(tmp_path):
    def vocabulary_and_notes(overrides):
        sizes = dry_run(load_config("mlp", overrides))
        return (sizes.total_parameters - (5 * 16 + 1) * 200) / (16 + 200 + 1), sizes.notes

    character_tokenizer("abc").save(tmp_path)
    assert vocabulary_and_notes({"data.tokenizer": "byte"}) == (257, [])
    assert vocabulary_and_notes({"data.tokenizer": "bpe", "data.vocab_size": 300}) == (300, [])
    assert vocabulary_and_notes({"model.vocab_size": 40}) == (40, [])
    assert vocabulary_and_notes({"data.tokenizer": str(tmp_path)}) == (4, [])
    assert vocabulary_and_notes({"data.path": str(tmp_path), "data.tokenizer": "byte"}) == (257, [])
    (tmp_path / "corpus.json").write_text('{"format_version": 2}')
    assert vocabulary_and_notes({"data.path": str(tmp_path)}) == (4, [])
    assert vocabulary_and_notes({"data.tokenizer": str(tmp_path / "tokenizer.json")}) == (4, [])
    size, [note] = vocabulary_and_notes({})
    assert f"assumed to have {size:.0f} tokens" in note


def test_the_gpu_config_fits_16_gb():
    assert dry_run(load_config("gpu", {"model.kernel": "gpu", "model.dtype": "bfloat16"})).bytes_per_device < 12e9


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_published_peaks_tell_similar_names_apart(kind, teraflops):
    assert hardware.published_peak(kind, "bfloat16") == (teraflops and teraflops * 1e12)
    assert hardware.published_peak(kind, "float32") is None


def test_an_unknown_device_is_measured_once(monkeypatch):
    peak = hardware.peak_flops("float32")
    assert 1e8 < peak < 1e14
    hardware._measured_peak.cache_clear()
    monkeypatch.setattr(hardware, "_time_matmul", None)
    assert hardware.peak_flops("float32") == peak
