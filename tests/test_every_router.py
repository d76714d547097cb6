"""What must hold for any router."""

import dataclasses
import logging
import sys

import pytest

import octavo
from moe_lm.routers import AllExperts, ByDomain, DocumentPool, LossFree, TopK, Tree
from tests.helpers import (
    ROOT,
    StopAt,
    assert_identical,
    init,
    moe_config,
    on_devices,
    run_python,
    tiny,
)

ROUTERS = [TopK(), LossFree(), AllExperts(), Tree(), DocumentPool(), ByDomain(groups=2)]
each_router = pytest.mark.parametrize("router", ROUTERS, ids=lambda router: type(router).__name__)


def check(router, *contracts):
    config = moe_config("unused", {"model.router": router, "model.shared_expert_dim": 8})
    return [finding for finding in octavo.check(config, contracts) if finding.status != "kept"]


@each_router
def test_no_router_looks_ahead_or_at_other_documents_or_rows_and_all_decode_as_they_score(router):
    assert not check(router, "look-ahead", "documents", "rows", "decoding")


def check_training():
    return [finding for router in ROUTERS[1:] for finding in check(router, "gradients", "meshes")]


@pytest.mark.slow
def test_every_router_learns_and_learns_the_same_on_a_mesh():
    assert not on_devices(2, check_training)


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


@pytest.mark.slow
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
