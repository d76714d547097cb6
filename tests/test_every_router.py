"""What must hold for any router."""

import dataclasses
import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo
from lm_core.data.batches import Layout, Windows
from lm_core.mesh import load_rows
from lm_core.model import NO_DOMAIN, Inputs
from lm_core.placement import MeshConfig, abstract_variables, shardings
from lm_core.training.step import compute_gradients
from moe_lm.routers import AllExperts, ByDomain, DocumentPool, LossFree, TopK, Tree
from tests.helpers import (
    ROOT,
    StopAt,
    assert_close,
    assert_identical,
    init,
    logits,
    moe_config,
    on_devices,
    random_batch,
    run_python,
    tiny,
)

ROUTERS = [TopK(), LossFree(), AllExperts(), Tree(), DocumentPool(), ByDomain(groups=2)]
each_router = pytest.mark.parametrize("router", ROUTERS, ids=lambda router: type(router).__name__)


def scores(model, rows):
    batch = Layout(24, 0, 0, 0).batch(Windows(jnp.array(rows), jnp.full(len(rows), NO_DOMAIN)))
    return logits(model, init(model), batch.inputs)


@each_router
def test_no_router_looks_ahead_or_at_other_documents_or_rows(router):
    model, rng = tiny(router=router, num_layers=1), np.random.default_rng(0)
    before, after = rng.integers(1, 27, (2, 2, 25))
    before[0, 8] = 0
    after[0, 8:18] = before[0, 8:18]
    assert_close(scores(model, after)[0, 8:18], scores(model, before)[0, 8:18], 1e-6)


@each_router
def test_sampling_routes_as_scoring_does(router, moe_run):
    config = tiny(router=router, num_layers=1)
    model = dataclasses.replace(moe_run, config=config, variables=init(config))
    prompts = ["ko", "sa re ti"]
    for prompt, sample in zip(prompts, model.sample(prompts, max_tokens=12, temperature=0).samples, strict=True):
        ids = model.tokenizer.encode_prompt(prompt)
        row = ids + sample.token_ids
        best = scores(config, [row + [1] * (25 - len(row))] * 2)[0, :, : model.tokenizer.vocab_size].argmax(axis=1)
        assert best[len(ids) - 1 : len(row) - 1].tolist() == sample.token_ids


def gradients_and_state(routers):
    batch, results = jax.device_get(random_batch(4, 8)), []
    batch = batch._replace(inputs=Inputs(*batch.inputs[:3], np.arange(4, dtype=np.int32)))
    for router in routers:
        model = tiny(router=router, num_layers=1, shared_expert_dim=8)
        config, mesh = octavo.Config(model=model, data=octavo.DataConfig(path="unused")), MeshConfig().build(model)
        variables = jax.device_put(init(model), shardings(abstract_variables(model, mesh)))
        with jax.set_mesh(mesh):
            rows = load_rows(lambda mine: jax.tree.map(lambda x: x[mine], batch), 4, mesh)
            result = jax.jit(compute_gradients, static_argnums=0)(config, variables, rows, jax.random.key(0))
        results.append(jax.device_get(result))
    return results


@pytest.mark.slow
def test_every_router_learns_and_learns_the_same_on_a_mesh():
    expected = gradients_and_state(ROUTERS[1:])
    assert_close(on_devices(2, gradients_and_state, ROUTERS[1:]), expected)
    for gradients, _, _ in expected:
        assert all(leaf.any() for leaf in jax.tree.leaves(gradients["layer_0"]["experts"]["router"]))


@each_router
def test_the_routing_report_takes_any_router(router, moe_run):
    config = tiny(router=router, num_layers=1)
    figures = octavo.routing_report(dataclasses.replace(moe_run, config=config, variables=init(config))).figures
    assert figures["top_k"] == (1 if isinstance(router, Tree) else 2)
    assert sum(figures["layers"][0]["load"]) == pytest.approx(1)


def test_a_routers_state_and_a_shared_expert_survive_a_resume(text_file, tmp_path):
    config = moe_config(text_file, {"model.router": LossFree(), "model.shared_expert_dim": 8, "steps": 10})
    octavo.train(config, tmp_path / "broken", observer=StopAt(5))
    resumed, whole = (octavo.train(config, tmp_path / name).variables for name in ("broken", "whole"))
    assert_identical(resumed, whole)
    assert whole["state"]["layer_0"]["experts"]["router"]["bias"].any()


def test_the_guides_router_trains_from_its_own_file_which_opening_the_run_needs(command, text_file, tmp_path):
    example = f"--config={ROOT}/examples/noisy_router.py"
    small = ["--config.model.num_layers=1", "--config.optimizer.name=adamw", "--config.data.tokenizer=char"]
    flags = [f"--config.data.path={text_file}", "--config.steps=2", "--config.model.router.noise=0.5", *small]
    assert command("train", example, *flags, f"--workdir={tmp_path}")[0] == 0
    assert octavo.load(tmp_path).config.router == sys.modules["octavo_config_noisy_router"].Noisy(noise=0.5)

    refused = run_python("eval.py", f"--model={tmp_path}")
    assert (refused.returncode, "'Noisy'" in refused.stderr, "--config=FILE" in refused.stderr) == (2, True, True)
    assert run_python("eval.py", f"--model={tmp_path}", example, "--split=test").returncode == 0


def test_a_collapsed_router_is_named_in_a_warning(text_file, tmp_path, caplog, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Collapsed(AllExperts):
        def logits(self, layer, x):
            return super().logits(layer, x).at[..., :2].add(20)

    monkeypatch.setattr(logging.getLogger("lm_core"), "handlers", [caplog.handler])
    octavo.train(moe_config(text_file, {"model.router": Collapsed(), "steps": 2}), tmp_path)
    assert "Dead experts in layer 0: [2, 3, 4, 5, 6, 7]" in caplog.text
