import shutil

import pytest

import octavo
from lm_core.runs.checkpoints import saved_steps
from lm_core.runs.folder import read_record
from tests.helpers import StopAt, assert_identical, made_up_words, mlp_config, moe_config, snapshot
from tests.test_training import curves


@pytest.fixture(scope="module")
def parent(names_file, tmp_path_factory):
    """Its vocabulary is padded, and its rate is constant up to step 20."""
    return octavo.train(settings(names_file, keep_every=10), tmp_path_factory.mktemp("parent")).run.folder


def settings(path, **changes):
    return mlp_config(path, {"model.vocab_size": 32, **changes})


def test_a_child_takes_the_weights_and_tokenizer_of_any_kept_step_and_outlives_its_parent(parent, tmp_path):
    parent = shutil.copytree(parent, tmp_path / "parent")
    original = octavo.load(parent, step=10)
    fewer_letters = [word for word in made_up_words(600, seed=1) if "b" not in word]
    (tmp_path / "other.txt").write_text("\n".join(fewer_letters))
    config = mlp_config(tmp_path / "other.txt", {"init_from": parent, "init_step": 10, "optimizer.learning_rate": 0})
    octavo.train(config, tmp_path / "child", observer=StopAt(5))
    shutil.rmtree(parent)
    child = octavo.train(config, tmp_path / "child")
    assert_identical(child.variables, original.variables)
    assert child.tokenizer.fingerprint == original.tokenizer.fingerprint
    assert (curves(tmp_path / "child")[0]["step"], read_record(child.run.folder)["parent_step"]) == (5, 10)
    assert octavo.evaluate(tmp_path / "child", "test")["test"].tokens > 0


def test_a_branch_equals_the_run_that_had_its_schedule_from_the_start(parent, names_file, tmp_path):
    cooldown = {"steps": 25, "optimizer.schedule": "wsd", "optimizer.cooldown": 0.2}
    before = snapshot(parent)
    direct = octavo.train(settings(names_file, **cooldown), tmp_path / "direct")
    config = settings(names_file, init_from=parent, init_step=20, init_state=True, **cooldown)
    branch = octavo.train(config, tmp_path / "branch")
    assert_identical(branch.variables, direct.variables)
    assert curves(branch.run.folder) == curves(direct.run.folder)[-1:]
    assert saved_steps(branch.run.folder) == [25]
    assert snapshot(parent) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_step": 15}, r"no step 15.*\[10, 20, 30\]"),
        ({"model.hidden_dim": 8}, "does not fit"),
        ({"init_state": True}, "nothing to train"),
        ({"init_state": True, "steps": 40, "optimizer.name": "sgd"}, "optimizer.name: 'adamw' -> 'sgd'"),
        ({"init_from": "/no/such/run"}, "/no/such/run"),
        ({"init_from": None, "init_state": True}, "need init_from"),
    ],
)
def test_a_parent_that_does_not_fit_is_refused_and_nothing_is_left(parent, names_file, tmp_path, changes, message):
    with pytest.raises(octavo.UserError, match=message):
        octavo.train(settings(names_file, **{"init_from": parent, **changes}), tmp_path / "child")
    assert not snapshot(tmp_path)


def test_tuning_on_short_windows_keeps_the_parents_long_one_also_on_a_resume(moe_run, text_file, tmp_path):
    config = moe_config(text_file, {"init_from": str(moe_run.run.folder), "data.seq_len": 4, "steps": 1})
    assert [octavo.train(config, tmp_path).config.sliding_window for _ in range(2)] == [16, 16]
