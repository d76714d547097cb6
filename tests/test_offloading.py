import dataclasses
import json
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import octavo
from lm_core.placement import abstract_variables
from moe_lm.offloading.cache import ExpertCache, PrefetchTrial
from moe_lm.offloading.loading import offload
from moe_lm.routers import DocumentPool, LossFree, Tree
from octavo import UserError
from octavo.exporting import export
from tests.helpers import init, tiny

PROMPTS = ["ba", "kolu mi"]


@pytest.fixture(scope="module")
def exported(moe_run, tmp_path_factory):
    """Wide enough that an expert spans many pages, and with matrices at every alignment."""
    config = tiny(num_layers=3, dim=18, head_dim=4, expert_dim=2048, top_k=3, init_std=0.1)
    model = dataclasses.replace(moe_run, config=config, variables=init(config), stop_ids=(99,))
    return export(model, tmp_path_factory.mktemp("exported"), max_shard_bytes=4_000_000)


def test_the_output_is_that_of_the_whole_model_and_a_larger_cache_hits_more(exported):
    expected, reports = octavo.load(exported).sample(PROMPTS, max_tokens=20).samples, []
    for size in (1, 4, 99):
        model = octavo.load(exported, expert_cache=size)
        assert model.sample(PROMPTS, max_tokens=20).samples == expected
        assert max(map(len, model.offloaded.experts.held)) <= size
        reports.append(model.offloaded.report())
    alone = octavo.load(exported, expert_cache=3).sample(PROMPTS[0], max_tokens=20)
    assert alone.samples == expected[:1]
    assert reports[0]["hit_rate"] < reports[1]["hit_rate"] < reports[2]["hit_rate"]
    assert reports[2]["misses"] <= 3 * 8
    assert reports[1]["prefetched"] > 0


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="Reads Linux's account of mapped pages.")
def test_released_experts_leave_memory(exported):
    def resident_bytes():
        mappings = re.findall(rf"{re.escape(str(exported))}.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)
        return 1024 * sum(map(int, mappings))

    store = octavo.load(exported, expert_cache=1).offloaded.experts.store
    before, everyone = resident_bytes(), list(np.ndindex(3, 8))
    for layer, expert in everyone:
        store.fetch_ahead(layer, expert)
    assert resident_bytes() - before >= 3 * 8 * 3 * 18 * 2048 * 4
    for layer, expert in everyone:
        store.release(layer, expert)
    assert resident_bytes() <= before


@pytest.mark.parametrize(
    "changes",
    [
        {"router": LossFree(), "shared_expert_dim": 8, "tie_embeddings": True},
        {"router": Tree(), "sliding_window": 4},
        {"router": DocumentPool()},
    ],
    ids=lambda changes: type(changes["router"]).__name__,
)
def test_other_routers_decode_the_same_with_a_cache(moe_run, changes):
    config = tiny(**changes)
    whole = dataclasses.replace(moe_run, config=config, variables=init(config), stop_ids=(99,))
    stored = dict(jax.tree.leaves_with_path(whole.variables))

    def read(like):
        return jax.tree.map_with_path(lambda path, _: stored[path], like)

    variables, offloaded = offload(config, whole.mesh, 2, abstract_variables(config, whole.mesh), read)
    cached = dataclasses.replace(whole, variables=variables, offloaded=offloaded)
    assert cached.sample("ba", max_tokens=12).samples == whole.sample("ba", max_tokens=12).samples


def test_the_command_takes_a_run_and_reports_its_cache(moe_run, command):
    flags = "sample", f"--model={moe_run.run.folder}", "--max_tokens=12"
    whole, cached = (json.loads(command(*flags, "--json", *more)[1]) for more in ([], ["--expert_cache=2"]))
    assert cached["samples"] == whole["samples"]
    assert 0 < cached["expert_cache"]["hit_rate"] < 1
    assert cached["expert_cache"]["peak_memory_bytes"] > 10**7
    assert "hit rate" in command(*flags, "--expert_cache=2")[2]


def test_a_cache_is_refused_where_it_makes_no_sense(mlp_run, moe_run, tmp_path):
    with pytest.raises(UserError, match="no experts"):
        octavo.load(mlp_run.run.folder, expert_cache=2)
    with pytest.raises(UserError, match="at least 1"):
        octavo.load(moe_run.run.folder, expert_cache=0)
    model = octavo.load(moe_run.run.folder, expert_cache=2)
    cached, whole = (octavo.evaluate(each, "test")["test"].loss for each in (model, moe_run))
    assert cached == pytest.approx(whole, abs=1e-5)
    with pytest.raises(UserError, match="cannot be exported"):
        export(model, tmp_path)


class RecordingStore:
    def __init__(self):
        self.layers, self.in_memory = [[]], set()

    def fetch(self, layer, expert):
        self.in_memory.add(expert)
        return f"weights {expert}"

    fetch_ahead = fetch

    def release(self, layer, expert):
        self.in_memory.remove(expert)


def test_the_least_recently_used_expert_goes_and_a_wrong_guess_evicts_nothing():
    cache = ExpertCache(store := RecordingStore(), 2)
    for experts, held in (([0], {0}), ([1], {0, 1}), ([0], {0, 1}), ([2], {0, 2}), ([3, 0], {0, 3})):
        assert dict(cache.visit(0, experts)) == {expert: f"weights {expert}" for expert in experts}
        assert store.in_memory == held
    assert (cache.hits, cache.misses) == (2, 4)

    cache.prefetch(0, [5, 6])
    assert dict(cache.visit(0, [6])) == {6: "weights 6"}
    assert (store.in_memory, cache.prefetched) == ({3, 6}, 1)


@pytest.mark.parametrize("cost", [0.5, 2.0])
def test_prefetching_stays_on_only_where_it_measures_faster(cost):
    trial = PrefetchTrial()
    for _ in range(100):
        trial.record(cost if trial.should_prefetch else 1.0)
    assert trial.should_prefetch == (cost < 1)
