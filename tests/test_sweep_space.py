"""Which trials a sweep has. Nothing here trains."""

import json
import logging
import math
import random
import re
import statistics

import pytest

from moe_lm.routers import TopK, Tree
from octavo import MLPConfig, UserError, load_config
from octavo.sweeps.names import label, trial_name
from octavo.sweeps.running import load_sweep
from octavo.sweeps.space import Range, Space, Sweep

MOE = load_config("moe")


def trials(**sweep):
    return dict(Space(MOE, Sweep(**sweep)).all_trials())


def test_a_grid_keeps_its_trials_as_it_grows_or_is_reordered():
    small = trials(grid={"optimizer.learning_rate": [1e-3], "model.top_k": [1, 2]})
    assert list(small) == ["learning_rate=0.001,top_k=1,seed=0", "learning_rate=0.001,top_k=2,seed=0"]
    grid = {"seed": range(2), "model.top_k": [4, 2.0, 1], "optimizer.learning_rate": [0.1, 0.001, 0.10]}
    large = trials(grid=grid)
    assert len(large) == 12
    assert small.items() <= large.items()
    assert list(trials(grid=dict(reversed(grid.items())))) == list(large)


def test_settings_may_change_together_and_so_may_the_model_or_its_router():
    models = {
        "mlp": {"model": MLPConfig(), "model.context": 7, "data.seq_len": 1},
        "wide": {"model.num_experts": 16, "model.top_k": 12, "model.router": TopK(z_coefficient=0)},
    }
    mlp, wide = (trials(grid={"kind": models})[f"kind={name},seed=0"] for name in models)
    assert (mlp.model.context, mlp.data.seq_len) == (7, 1)
    assert (wide.model.top_k, wide.model.router.z_coefficient) == (12, 0)
    names = list(trials(grid={"model.router": [TopK(), TopK(z_coefficient=0)]}))
    assert re.fullmatch(r"router=TopK,seed=0 router=TopK-[0-9a-f]{8},seed=0", " ".join(names))


def test_the_example_sweep_matches_active_parameters_in_pairs():
    example = Space(load_config("sparse_or_dense"), load_sweep("sparse_or_dense")).all_trials()
    models = [trial.config.model for trial in example]
    assert len(models) == 18
    assert len({(model.dim, min(model.top_k, model.num_experts) * model.expert_dim) for model in models}) == 3


def test_any_values_give_safe_and_distinct_names():
    rng = random.Random(0)
    values = {"".join(rng.choices("a./\\ ,=$é\n\0*-", k=rng.choice([1, 2, 3, 300]))) for _ in range(500)}
    names = {trial_name({f"key{i}": label(value) for i in range(rng.choice([1, 9]))}, 0) for value in values}
    assert len(names) == len(values)
    assert all(re.fullmatch(r"[\w.,=-]{1,200}", name, re.ASCII) for name in names)
    assert (
        trial_name({"model.vocab_size": "1", "data.vocab_size": "2"}, 3)
        == "data.vocab_size=2,model.vocab_size=1,seed=3"
    )


def test_a_random_search_follows_its_ranges_and_keeps_its_draws():
    search = {
        "optimizer.learning_rate": Range(1e-4, 1, log=True),
        "optimizer.weight_decay": Range(0, 1),
        "optimizer.beta2": Range(0.99, 0.999),
        "model.num_layers": Range(1.0, 3.0),
        "optimizer.name": ["sgd", "muon"],
    }
    many = trials(search=search, draws=200)
    optimizers = [config.optimizer for config in many.values()]
    assert statistics.fmean(math.log10(o.learning_rate) for o in optimizers) == pytest.approx(-2, abs=0.25)
    assert statistics.pstdev(o.weight_decay for o in optimizers) == pytest.approx(12**-0.5, abs=0.03)
    assert len({o.beta2 for o in optimizers}) > 150
    assert {o.name for o in optimizers} == {"sgd", "muon"}
    assert {config.model.num_layers for config in many.values()} == {1, 2, 3}
    assert list(trials(search=search, draws=5)) == list(many)[:5]
    assert not trials(search=search, draws=5, search_seed=1).keys() & many.keys()


def test_draws_that_round_alike_are_drawn_again_or_reported(caplog, monkeypatch):
    search = {"optimizer.learning_rate": Range(1e-3, 2e-3)}
    space = Space(MOE, Sweep(search=search, draws=20))
    assert len({str(space.random_draw(number)) for number in range(20)}) < 20, "the example needs a repeat"
    assert len(trials(search=search, draws=20)) == 20
    assert list(trials(search=search, draws=30))[:20] == list(trials(search=search, draws=20))
    monkeypatch.setattr(logging.getLogger("octavo"), "propagate", True)
    assert len(trials(search={"model.top_k": Range(1, 3)}, draws=20)) == 3
    assert "only 3 different draws, and not 20" in caplog.text


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"model.top_k": [1, 9]}, "Trial model.top_k=9: .*cannot exceed"),
        ({"model.topk": [1]}, "Did you mean 'top_k'"),
        ({"steps": []}, "no values"),
        ({"optimizer.name": "sgd"}, "list of values"),
        ({"size": {"a": 1}}, "needs settings"),
        ({"size": {"a": {"steps": 1}}, "steps": [2]}, "both set steps"),
        ({"size": {"a": {"steps": 1}, "A": {"steps": 2}}}, "only in case"),
        ({"steps": range(1, 200), "seed": range(200)}, "39,800 trials"),
    ],
)
def test_a_bad_grid_is_refused(grid, message):
    with pytest.raises(UserError, match=message):
        trials(grid=grid)


def test_values_on_the_command_line_are_typed_like_their_settings(command, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("octavo.commands.sweep.sweep", lambda config, over, *_, **__: seen.append(over) or [])
    grid = ["steps=1e3", "data.path=007,gs://a/b", "optimizer.clip_norm=None,1", "config.model.remat=false,True"]
    grid.append("model.router=TopK,Tree")
    flags = ["--grid", *grid, "--grid=optimizer.boundaries=[],[0.5,0.9]", "--search=optimizer.beta1=0.1:0.9:log"]
    status, output, errors = command("sweep", "--config=moe", *flags, "--config.steps=5", "--json")
    assert (status, json.loads(output)) == (0, [])
    assert "--config.steps has no effect" in errors
    assert seen[0].search == {"optimizer.beta1": Range(0.1, 0.9, log=True)}
    assert seen[0].grid == {
        "steps": [1000],
        "model.router": [TopK(), Tree()],
        "data.path": ["007", "gs://a/b"],
        "optimizer.clip_norm": [None, 1],
        "model.remat": [False, True],
        "optimizer.boundaries": [[], [0.5, 0.9]],
    }
