"""Training and scoring on users' corpora, through the public interface."""

import dataclasses
import json
import shutil

import pytest

import octavo
from lm_core.runs.folder import read_metrics, read_run
from lm_core.storage.files import as_folder
from lm_core.training.plan import make_plan
from octavo import UserError, prepare
from octavo.sweeps.checks import keep_revision
from tests.corpora import WORDS, corpus_at, json_lines, listen, write
from tests.helpers import ROOT, mlp_config

FORMAT_1 = {"seed=0": (3.1774, 3.2043), "seed=1": (3.2192, 3.2118)}
"""The validation and test losses with which the release that wrote tests/stored/sweep-v1 finishes it."""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_runs_splits_are_scored_from_the_cache_or_from_unchanged_files(names_file, tmp_path, cache):
    path = shutil.copy(names_file, tmp_path / "names.txt")
    model = octavo.train(mlp_config(path), tmp_path / "run")
    expected = octavo.evaluate(model, "test")
    path.unlink()
    assert octavo.evaluate(model, "test") == expected
    shutil.rmtree(cache)
    with pytest.raises(UserError, match=r"(?s)no such file.*--data"):
        octavo.evaluate(model, "test")
    write(path, names_file.read_text() + "ba\n")
    with pytest.raises(UserError, match="has changed since"):
        octavo.evaluate(model, "test")
    shutil.copy(names_file, path)
    assert octavo.evaluate(model, "test") == expected


def test_new_text_scores_the_same_in_any_format(mlp_run, tmp_path):
    expected = octavo.evaluate(mlp_run, data=write(tmp_path / "a.txt", "\n".join(WORDS)))
    prepare(tmp_path / "a.txt", tmp_path / "prepared", format="list", tokenizer=mlp_run.run.folder)
    for data, options in {
        write(tmp_path / "a.jsonl", json_lines(WORDS)): {},
        write(tmp_path / "b.dump", json_lines(WORDS, "name")): {"format": "jsonl", "field": "name"},
        write(tmp_path / "c.csv", "\n".join(WORDS).encode("utf-16")): {"format": "list", "encoding": "utf-16"},
        tmp_path / "prepared": {},
    }.items():
        [score] = octavo.evaluate(mlp_run, data=data, **options).values()
        assert (score.tokens, score.loss) == (expected["data"].tokens, pytest.approx(expected["data"].loss, abs=1e-5))


def test_a_vocabulary_with_two_ids_swapped_is_refused_by_train_and_eval(mlp_run, names_file, tmp_path):
    def swap(folder):
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        vocabulary = definition["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        write(folder / "tokenizer.json", json.dumps(definition))

    settings, run = mlp_config(names_file).data, shutil.copytree(mlp_run.run.folder, tmp_path / "run")
    prepare(settings, tmp_path / "edited")
    swap(tmp_path / "edited")
    with pytest.raises(UserError, match="not the tokenizer that this corpus was prepared with"):
        octavo.train(mlp_config(tmp_path / "edited"), tmp_path / "new")

    prepare(settings, tmp_path / "swapped", tokenizer=tmp_path / "edited")
    with pytest.raises(UserError, match="tokenizer"):
        octavo.train(mlp_config(tmp_path / "swapped"), run)
    with pytest.raises(UserError, match="another tokenizer"):
        octavo.evaluate(mlp_run, data=tmp_path / "swapped")


def test_a_mixture_reports_a_loss_for_each_source(names_file, tmp_path):
    write(tmp_path / "echo.jsonl", json_lines("a" * length for length in range(10, 60)))
    config = mlp_config((f"names={names_file}", f"echo={tmp_path}/echo.jsonl"), {"data.weights": (1, 3)})
    scores = octavo.evaluate(octavo.train(config, tmp_path / "run"), "validation")
    assert list(scores) == ["validation", "validation/names", "validation/echo"]
    assert scores["validation/echo"].loss < scores["validation"].loss < scores["validation/names"].loss
    logged = read_metrics(tmp_path / "run")[-1]
    for name in ("names", "echo"):
        assert logged[f"validation/loss/{name}"] == pytest.approx(scores[f"validation/{name}"].loss, abs=1e-5)


@pytest.fixture
def old_sweep(tmp_path, monkeypatch):
    """Its data has a test file, end markers, quoted cells, notes and a leak, all of which are read otherwise today."""
    for name in ("sweep-v1", "sweep-v1-data"):
        shutil.copytree(ROOT / "tests/stored" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    stored = read_run(as_folder("sweep-v1/seed=0")).config
    data = mlp_config("sweep-v1-data", {"data.format": "text"}).data
    assert (stored.data.revision, data.revision) == (1, 2)
    return dataclasses.replace(stored, data=data)


def assert_scores_as_format_1(name):
    scores = octavo.evaluate(f"sweep-v1/{name}")
    assert [score.tokens for score in scores.values()] == [1686, 136, 241]
    assert (scores["validation"].loss, scores["test"].loss) == pytest.approx(FORMAT_1[name], abs=1e-3)


def test_a_run_of_format_1_resumes_and_is_scored_on_its_own_splits_with_no_flag(old_sweep, cache, monkeypatch):
    with pytest.raises(UserError, match="both text files and records"):
        corpus_at("sweep-v1-data")
    assert octavo.evaluate("sweep-v1/seed=0", "test")["test"].tokens == 241
    for _ in range(2):  # The second time, its record is today's.
        shutil.rmtree(cache)
        said = listen(monkeypatch)
        octavo.train(old_sweep, "sweep-v1/seed=0")
        assert "flatters the score. data.revision=1" in said[-1]
        assert_scores_as_format_1("seed=0")


def test_a_child_on_its_parents_data_keeps_the_parents_splits(old_sweep):
    def plan(path):
        data = dataclasses.replace(old_sweep.data, path=path)
        child = dataclasses.replace(old_sweep, data=data, steps=50, init_from="sweep-v1/seed=0", init_state=True)
        return make_plan(child, as_folder("child"), None, lambda config: None, False)

    parent = read_run(as_folder("sweep-v1/seed=0"))
    assert plan(shutil.copytree("sweep-v1-data", "moved")).corpus.fingerprint == parent.corpus_fingerprint
    assert plan("sweep-v1-data/stories.txt").config.data.revision == 2


def test_scoring_says_what_was_cut_and_what_was_read(names_file, tmp_path, monkeypatch):
    names = names_file.read_text().split()
    copy, own = "".join(names[:30]), "".join(names[:30])[::-1]
    write(tmp_path / "raw/train.jsonl", json_lines([*names, copy]))
    write(tmp_path / "raw/valid.jsonl", json_lines([own, None, copy + "a"]))
    model = octavo.train(mlp_config(tmp_path / "raw", {"data.split": "hash"}), tmp_path / "run")
    said = listen(monkeypatch)
    octavo.evaluate(model, "validation")
    assert "It is cut, and not scored" in said[-1]
    octavo.evaluate(model, data=tmp_path / "raw/valid.jsonl")
    assert said[-2].startswith("Read valid.jsonl")
    assert said[-1].startswith("Left out 1 records")


def test_a_sweep_of_format_1_goes_on_and_its_new_trials_get_the_same_splits(old_sweep):
    config = keep_revision(old_sweep, as_folder("sweep-v1"))
    statuses = octavo.sweep(config, octavo.Sweep(grid={"seed": [0, 1]}), "sweep-v1")
    assert [trial.status for trial in statuses] == ["finished"] * 2
    for name in FORMAT_1:
        assert_scores_as_format_1(name)
    assert keep_revision(old_sweep, as_folder("new")) == old_sweep


def test_training_and_scoring_say_that_a_published_split_leaks(names_file, tmp_path, command):
    flags = "--config=makemore", f"--config.data.path={names_file}", "--config.steps=1", f"--workdir={tmp_path}/run"
    for arguments in (("train", *flags), ("train", *flags), ("eval", f"--model={tmp_path}/run", "--split=test")):
        status, _, errors = command(*arguments)
        assert (status, errors.count("validation items) and")) == (0, 1)
