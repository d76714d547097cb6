"""What a run goes on with, what it refuses, and what it keeps."""

import json
import shlex
import shutil

import jax
import pytest

import octavo
from lm_core.runs.checkpoints import Superseded, find_step, read_progress, restore_variables, saved_steps
from lm_core.runs.folder import read_metrics, read_record
from lm_core.runs.lock import RunIsLive
from lm_core.storage.files import as_folder
from lm_core.training.observer import Observer
from octavo import fingerprints
from octavo.config_files import override
from tests.helpers import ROOT, StopAt, assert_identical, mlp_config, moe_config, snapshot
from tests.test_training import curves


def is_finished(run):
    steps = read_record(run)["config"]["steps"]
    return steps in saved_steps(run) and read_progress(run, steps).reported_step == steps


@pytest.fixture(scope="module")
def stopped_run(names_file, tmp_path_factory):
    return octavo.train(mlp_config(names_file), tmp_path_factory.mktemp("stopped"), observer=StopAt(20)).run.folder


@pytest.fixture
def stopped(stopped_run, tmp_path):
    """The run of `mlp_run` at step 20, moved to a folder with an awkward name."""
    return as_folder(shutil.copytree(stopped_run, tmp_path / "moved [1] é #2 50%"))


@pytest.fixture
def finished(mlp_run, tmp_path):
    return as_folder(shutil.copytree(mlp_run.run.folder, tmp_path / "finished"))


def rates(folder):
    return {record["step"]: record["train/learning_rate"] for record in read_metrics(folder)}


def test_a_moved_run_with_moved_data_goes_on_exactly(mlp_run, stopped, names_file, tmp_path):
    assert not is_finished(stopped)
    moved = shutil.copy(names_file, tmp_path / "moved.txt")
    model = octavo.train(mlp_config(moved, {"checkpoint_seconds": 60}), stopped)
    assert_identical(model.variables, mlp_run.variables)
    assert curves(stopped) == curves(mlp_run.run.folder)
    assert is_finished(stopped)
    [earlier] = read_record(stopped)["earlier"]
    assert (earlier["until_step"], earlier["config"]["checkpoint_seconds"]) == (20, 300)


def test_a_stop_inside_a_validation_repeats_it_on_resume(mlp_run, names_file, tmp_path):
    class StopsWhileValidating(StopAt):
        asked = 0

        def should_stop(self):
            self.asked += self.step == 25
            return self.asked == 2  # First after step 25, and then from inside the validation of step 30.

    folder = octavo.train(mlp_config(names_file), tmp_path, observer=StopsWhileValidating(0)).run.folder
    assert (saved_steps(folder)[-1], read_metrics(folder)[-1]["step"], is_finished(folder)) == (30, 25, False)
    assert_identical(octavo.train(mlp_config(names_file), folder).variables, mlp_run.variables)
    assert curves(folder) == curves(mlp_run.run.folder)
    assert find_step(folder, "best") == find_step(mlp_run.run.folder, "best")


def test_an_interrupt_in_a_notebook_saves(mlp_run, names_file, tmp_path):
    class Interrupts(Observer):
        def on_progress(self, step, metrics):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        octavo.train(mlp_config(names_file), tmp_path, observer=Interrupts())
    assert saved_steps(as_folder(tmp_path)) == [1]
    octavo.train(mlp_config(names_file), tmp_path)
    assert curves(tmp_path) == curves(mlp_run.run.folder)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"model.rope_base": 500}, "model.rope_base: 1000000.0 -> 500.0"),
        ({"data.tokenizer": "byte"}, "data.tokenizer: 'char' -> 'byte'"),
        ({"optimizer.learning_rate": 0.5}, "optimizer.learning_rate: 0.02 -> 0.5"),
        ({"steps": 20}, "steps: 30 -> 20"),
        ({"init_from": "other"}, "init_from: None -> 'other'"),
    ],
)
def test_other_settings_are_refused_with_the_difference(moe_run, text_file, change, difference):
    before = snapshot(moe_run.run.folder)
    with pytest.raises(octavo.UserError, match=r"another --workdir") as refusal:
        octavo.train(moe_config(text_file, change), moe_run.run.folder)
    assert difference in str(refusal.value)
    assert snapshot(moe_run.run.folder) == before


@pytest.mark.parametrize(("addition", "difference"), [(" baba", "tokens: {'train'"), (" xyz", "'x', 'y', 'z'")])
def test_other_data_is_refused_with_the_difference(moe_run, text_file, tmp_path, addition, difference):
    (tmp_path / "other.txt").write_text(text_file.read_text() + addition)
    with pytest.raises(octavo.UserError, match=r"data.*:\n  data.path: .*other.txt") as refusal:
        octavo.train(moe_config(tmp_path / "other.txt"), moe_run.run.folder)
    assert difference in str(refusal.value)


def test_a_tokenizer_file_may_move_or_go_but_not_change(mlp_run, names_file, tmp_path):
    def train(name):
        return octavo.train(mlp_config(names_file, {"data.tokenizer": tmp_path / name}), tmp_path / "run")

    tokenizer = json.loads((mlp_run.run.folder / "tokenizer.json").read_text())
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps(tokenizer))
    train("a.json")
    train("b.json")
    (tmp_path / "a.json").unlink()
    train("a.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "a.json").write_text(json.dumps(tokenizer))
    with pytest.raises(octavo.UserError, match="the tokenizer: other tokens or other ids"):
        train("a.json")


def test_more_steps_never_raise_a_rate_that_has_decayed(finished, names_file):
    longer = mlp_config(names_file, {"steps": 60})
    octavo.train(longer, finished, observer=StopAt(40))
    octavo.train(longer, finished)
    assert [rate for step, rate in rates(finished).items() if step >= 30] == pytest.approx([0.03 * 0.316**2] * 7)
    assert 30 in saved_steps(finished), "the end of the first run is kept for good"


def test_more_steps_before_any_decay_stretch_the_schedule(stopped, names_file):
    octavo.train(mlp_config(names_file, {"steps": 60}), stopped)
    assert [rates(stopped)[step] for step in (45, 50, 55)] == pytest.approx([0.03, 0.03 * 0.316, 0.03 * 0.316**2])


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_more_steps_after_a_decay_to_nothing_are_refused_with_flags_that_branch(
    command, names_file, tmp_path, schedule
):
    (file := tmp_path / "mine.py").write_text(
        "from tests.helpers import mlp_config\n"
        f"def get_config(): return mlp_config({str(names_file)!r}, {{'optimizer.schedule': {schedule!r}}})"
    )
    train = "train", f"--config={file}", f"--workdir={tmp_path}/a run"
    assert command(*train)[0] == 0
    before = snapshot(tmp_path / "a run")
    status, _, errors = command(*train, "--config.steps=60")
    assert (status, snapshot(tmp_path / "a run")) == (2, before)
    assert command(*train, "--config.steps=60", *shlex.split(errors.splitlines()[-1]))[0] == 0
    branch = rates(as_folder(tmp_path / "a run-longer"))
    assert min(branch) == 35
    assert branch[35] > 0.01


@pytest.mark.parametrize("as_branch", [False, True])
def test_a_warm_up_that_is_done_stays_done(names_file, tmp_path, as_branch):
    warm = {"optimizer.warmup": 0.2}
    folder = octavo.train(mlp_config(names_file, warm), tmp_path / "a", observer=StopAt(10)).run.folder
    longer = mlp_config(names_file, warm | {"steps": 15_000})
    if as_branch:
        longer, folder = override(longer, {"init_from": folder, "init_state": True}), as_folder(tmp_path / "b")
    for stop in (15, 20):
        octavo.train(longer, folder, observer=StopAt(stop))
    assert [rates(folder)[step] for step in (15, 20)] == pytest.approx([0.03, 0.03])
    with pytest.raises(octavo.UserError, match=r"optimizer\.warmup"):
        octavo.train(override(longer, {"optimizer.warmup": 0}), folder)


def test_another_validation_subset_scores_the_best_step_again(stopped, names_file):
    receipt = json.loads((stopped / "checkpoints/20/receipt.json").read_text())
    receipt["progress"]["best_loss"] = 0.01  # As if the old subset had been an easy one.
    (stopped / "checkpoints/20/receipt.json").write_text(json.dumps(receipt))
    octavo.train(mlp_config(names_file, {"eval_tokens": 100_000}), stopped)
    loss, step = min((r["validation/loss"], r["step"]) for r in read_metrics(stopped) if "validation/loss" in r)
    assert (read_progress(stopped, 30).best_loss, find_step(stopped, "best")) == (loss, step)


def test_what_was_kept_for_good_outlives_a_change_of_keep_every(names_file, tmp_path):
    octavo.train(mlp_config(names_file, {"keep_every": 4}), tmp_path, observer=StopAt(10))
    folder = octavo.train(mlp_config(names_file, {"checkpoint_every": 5}), tmp_path).run.folder
    assert saved_steps(folder) == sorted({4, 8, 25, 30, find_step(folder, "best")})


def test_the_clock_saves_too(names_file, tmp_path):
    config = mlp_config(names_file, {"checkpoint_seconds": 1e-6, "eval_every": 100})
    assert saved_steps(octavo.train(config, tmp_path).run.folder) == [25, 30]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(mlp_run, stopped, names_file):
    largest = max(
        (path for path in snapshot(stopped) if path.parts[:3] == ("checkpoints", "20", "optimizer")),
        key=lambda path: (stopped / path).is_file() and (stopped / path).stat().length,
    )
    (stopped / largest).write_bytes(b"")
    assert (find_step(stopped, "latest"), find_step(stopped, "latest", whole_state=True)) == (20, 10)
    with (stopped / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 25, "tr')
    assert_identical(octavo.train(mlp_config(names_file), stopped).variables, mlp_run.variables)
    assert curves(stopped) == curves(mlp_run.run.folder)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_afresh(stopped, names_file):
    for step in saved_steps(stopped):
        (stopped / f"checkpoints/{step}/optimizer").rmtree()
    before = snapshot(stopped)
    with pytest.raises(octavo.UserError, match="damaged"):
        octavo.train(mlp_config(names_file), stopped)
    assert snapshot(stopped) == before


def test_a_live_run_refuses_a_second_trainer_and_is_read_unchanged(names_file, tmp_path):
    class Intrudes(StopAt):
        def on_start(self, config, step):
            before = snapshot(tmp_path)
            with pytest.raises(RunIsLive):
                octavo.train(mlp_config(names_file), tmp_path)
            if step:
                octavo.evaluate(tmp_path, "test")
                octavo.load(tmp_path, step="best").sample(max_tokens=4)
            assert snapshot(tmp_path) == before

    octavo.train(mlp_config(names_file), tmp_path, observer=Intrudes(10))
    (tmp_path / "checkpoints/20.orbax-checkpoint-tmp").mkdir()  # A save in progress.
    octavo.train(mlp_config(names_file), tmp_path, observer=Intrudes(15))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["10", "15"]


def test_a_reader_moves_on_from_a_checkpoint_that_is_being_deleted(mlp_run, finished, monkeypatch):
    (finished / "checkpoints/20/receipt.json").unlink()
    with pytest.raises(Superseded):
        restore_variables(finished, 20, mlp_run.variables)
    latest = iter([20, 30])
    monkeypatch.setattr("octavo.loading.find_step", lambda *_: next(latest))
    assert_identical(octavo.load(finished).variables, mlp_run.variables)


def test_a_finished_run_is_left_as_it_is(mlp_run, finished, names_file):
    before = snapshot(finished)
    assert_identical(octavo.train(mlp_config(names_file), finished).variables, mlp_run.variables)
    octavo.evaluate(finished, "test")
    assert snapshot(finished) == before


@pytest.mark.parametrize(("name", "text"), [("notes.txt", "mine"), ("config.json", '{"model_type": "mixtral"}')])
def test_a_folder_that_is_no_run_is_never_written_to(names_file, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    before = snapshot(tmp_path)
    for workdir, message in (
        (tmp_path, "not a run"),
        (tmp_path / name, "is a file"),
        (tmp_path / name / "a", "Cannot"),
    ):
        with pytest.raises(octavo.UserError, match=message):
            octavo.train(mlp_config(names_file), workdir)
    assert snapshot(tmp_path) == before


def test_a_refused_start_leaves_nothing(names_file, tmp_path):
    with pytest.raises(octavo.UserError, match="mesh"):
        octavo.train(mlp_config(names_file, {"mesh.data": jax.device_count() + 1}), tmp_path / "a" / "b")
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("left", [[".lock", ".config.json.partial"], [".lock", "config.json", "metrics.jsonl"]])
def test_a_run_killed_before_its_first_checkpoint_has_nothing_to_lose(mlp_run, moe_run, names_file, tmp_path, left):
    if "metrics.jsonl" in left:
        (tmp_path / "checkpoints").mkdir()
    for name in left:
        source = moe_run.run.folder / name
        (tmp_path / name).write_bytes(source.read_bytes() if source.exists() else b"{")
    octavo.train(mlp_config(names_file), tmp_path)
    assert curves(tmp_path) == curves(mlp_run.run.folder)


def test_a_newer_format_is_refused(finished, names_file):
    (finished / "config.json").write_text(json.dumps(read_record(finished) | {"format_version": 3}))
    shutil.rmtree(finished / "checkpoints")  # A newer format may keep them elsewhere.
    for use in (octavo.load, lambda folder: octavo.train(mlp_config(names_file), folder)):
        with pytest.raises(octavo.UserError, match=r"run format 3.* Upgrade"):
            use(finished)


def test_the_commit_is_that_of_the_code(tmp_path, monkeypatch):
    if not (ROOT / ".git").exists():
        pytest.skip("This is no git checkout.")
    git_commit = fingerprints.git_commit.__wrapped__
    here = git_commit()
    monkeypatch.chdir(tmp_path)
    assert git_commit() == here
    assert len(here.removesuffix("-dirty")) == 40
    monkeypatch.setattr(fingerprints, "ROOT", ROOT / "tests")  # As site-packages inside a user's repository.
    assert git_commit() is None


@pytest.mark.parametrize(("name", "stored", "final"), [("run-v1", 2.13243, 2.07580), ("run-v1-muon", 2.11603, 2.09445)])
def test_the_stored_runs_of_format_1_open_and_resume(tmp_path, name, stored, final):
    """Never make these examples again: they stand for the runs that users already have."""
    folder = as_folder(shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "run"))
    config = override(octavo.load(folder).run.config, {"data.path": ROOT / "tests/stored/run-v1.txt"})
    octavo.train(config, folder)
    losses = {r["step"]: r["validation/loss"] for r in read_metrics(folder) if "validation/loss" in r}
    assert losses == pytest.approx({10: stored, 20: final}, abs=1e-3)
    earlier = octavo.evaluate(octavo.load(folder, step=10), "validation")["validation"]
    assert earlier.loss == pytest.approx(stored, abs=1e-4)


@pytest.mark.parametrize("code_differs", [False, True])
def test_the_stored_run_of_format_2_opens_and_resumes(tmp_path, code_differs):
    """Never make this example again either. Where its code is not today's, its stored outputs decide."""
    folder = as_folder(shutil.copytree(ROOT / "tests/stored/run-v2", tmp_path / "run"))
    path = folder / "checkpoints/10/receipt.json"
    receipt = json.loads(path.read_text())
    assert receipt["checksums"].keys() == receipt["files"].keys()
    if code_differs:
        receipt["code"]["digests"]["moe_lm/model.py"] = "0" * 12
        path.write_text(json.dumps(receipt | {"outputs": [loss + 0.01 for loss in receipt["outputs"]]}))
        with pytest.raises(octavo.UserError, match="trained as another model"):
            octavo.load(folder)
        path.write_text(json.dumps(receipt))
    model = octavo.load(folder)
    assert [layer.num_experts for layer in model.config.layers] == [1, 4]
    octavo.train(override(model.run.config, {"data.path": ROOT / "tests/stored/run-v1.txt"}), folder)
    losses = {r["step"]: r["validation/loss"] for r in read_metrics(folder) if "validation/loss" in r}
    assert losses == pytest.approx({10: 2.15535, 20: 2.06349}, abs=1e-3)


def test_more_steps_never_replace_final_weights_that_lost_their_optimizer(finished, names_file):
    (finished / "checkpoints/30/optimizer").rmtree()
    with pytest.raises(octavo.UserError, match="init_from"):
        octavo.train(mlp_config(names_file, {"steps": 60}), finished)
    assert saved_steps(finished)[-1] == 30


@pytest.mark.parametrize("pattern", ["checkpoints", "checkpoints/*", "checkpoints/*/receipt.json"])
def test_logs_survive_deleted_checkpoints(finished, names_file, pattern):
    for path in list(finished.glob(pattern)):
        path.rmtree() if path.is_dir() else path.unlink()
    with pytest.raises(octavo.UserError, match="erase its logs"):
        octavo.train(mlp_config(names_file, {"seed": 1}), finished)
    assert len(read_metrics(finished)) == 6


def test_a_mistyped_step_count_that_saved_nothing_can_be_taken_back(stopped, names_file, mlp_run):
    class Crashes(octavo.Observer):
        def on_progress(self, step, metrics):
            raise RuntimeError("crash")

    with pytest.raises(RuntimeError, match="crash"):
        octavo.train(mlp_config(names_file, {"steps": 60}), stopped, observer=Crashes())
    assert_identical(octavo.train(mlp_config(names_file), stopped).variables, mlp_run.variables)


def test_data_that_cannot_be_read_is_not_called_other_data(moe_run, tmp_path):
    with pytest.raises(octavo.UserError, match=r"(?s)^Cannot read the data of the run.*no such file"):
        octavo.train(moe_config(tmp_path / "gone.txt"), moe_run.run.folder)


def test_a_record_that_was_edited_badly_says_so(finished):
    (finished / "config.json").write_text(json.dumps(read_record(finished) | {"config": None}))
    with pytest.raises(octavo.UserError, match="has lost its config"):
        octavo.load(finished)


def test_a_run_without_its_tokenizer_says_so(moe_run, tmp_path):
    shutil.copytree(moe_run.run.folder, tmp_path / "run")
    (tmp_path / "run/tokenizer.json").unlink()
    with pytest.raises(octavo.UserError, match="has lost its tokenizer"):
        octavo.load(tmp_path / "run")
