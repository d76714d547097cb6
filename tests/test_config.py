import json

import pytest

import octavo
from moe_lm.routers import Router
from octavo import Config, UserError, load_config
from octavo.config_files import bundled_configs


@pytest.mark.parametrize("name", bundled_configs())
def test_bundled_configs_round_trip_through_json(name):
    config = load_config(name)
    assert Config.from_json(json.loads(json.dumps(config.to_json()))) == config


def test_overrides_are_validated_together():
    model = load_config("moe", {"model.top_k": 12, "model.num_experts": 16}).model
    assert (model.top_k, model.num_experts) == (12, 16)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.topk": 1}, "Did you mean 'top_k'"),
        ({"model.top_k": 9}, "cannot exceed"),
        ({"steps": 0}, "steps must be positive"),
        ({"steps": 1.5}, "steps must be int"),
        ({"optimizer.name": "adam"}, "adamw"),
        ({"optimizer.learning_rate": float("nan")}, "learning_rate"),
        ({"optimizer.boundaries": [1000]}, "fractions"),
        ({"microbatches": 3}, "multiple"),
    ],
)
def test_bad_settings_are_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("moe", overrides)


def test_a_misspelt_key_in_a_file_is_refused_with_the_nearest_name(tmp_path):
    (tmp_path / "mine.py").write_text("import octavo\ndef get_config():\n    return octavo.MLPConfig(contxt=3)\n")
    with pytest.raises(UserError, match=r"mine.py: .*'contxt'. Did you mean 'context'"):
        load_config(tmp_path / "mine.py")


def test_a_stored_router_that_is_not_loaded_asks_for_its_file():
    stored = load_config("moe").model.to_json() | {"router": {"type": "Mine"}}
    with pytest.raises(UserError, match=r"'Mine'.*--config=FILE"):
        octavo.TransformerConfig.from_json(stored)


def test_a_users_router_is_never_taken_for_the_built_in_one_of_its_name():
    built_in = load_config("moe").model.router
    own = type("TopK", (type(built_in),), {"__module__": "mine"})()
    assert own.to_json()["type"] != built_in.to_json()["type"]
    assert [type(Router.from_json(router.to_json())) for router in (built_in, own)] == [type(built_in), type(own)]
