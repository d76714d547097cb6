import importlib
import json
import signal
import subprocess
import sys

import pytest

import octavo
from lm_core.runs.folder import read_metrics
from lm_core.runs.lock import lock
from lm_core.storage.files import as_folder
from lm_core.training import chunks
from octavo.comparison.rows import compare
from octavo.sweeps.outcome import Outcome
from octavo.sweeps.running import sweep
from octavo.sweeps.space import Range, Space, Sweep
from tests.gcs import BUCKET, with_bucket
from tests.helpers import ROOT, StopAt, assert_identical, mlp_config, snapshot
from tests.test_tasks import write_items

QUICK = {"sample_every": None, "eval_every": 15}
FILE = """
from octavo.sweeps.space import Sweep
from tests.helpers import mlp_config

def get_config():
    return mlp_config({path!r}, {quick})

def get_sweep():
    return Sweep(grid={{"optimizer.learning_rate": [0.03, 0.001], "seed": [0, 1]}})
"""
KILLED_WORKER = """
import os, signal, sys
from octavo.sweeps.running import sweep
from tests.helpers import Observer

class Killer(Observer):
    def on_start(self, config, step):
        self.rate = config.optimizer.learning_rate

    def on_progress(self, step, metrics):
        if self.rate == 0.001 and step == 25:
            os.kill(os.getpid(), signal.SIGKILL)

sweep(sys.argv[1], workdir=sys.argv[2], worker=(0, 2), observer=Killer())
"""


@pytest.fixture
def sweep_file(names_file, tmp_path):
    (tmp_path / "mine.py").write_text(FILE.format(path=str(names_file), quick=QUICK))
    return tmp_path / "mine.py"


@pytest.fixture
def adaptive():
    pytest.importorskip("optuna")
    return importlib.import_module("octavo.sweeps.adaptive")


def statuses(trials):
    return {trial.folder.name: trial.status for trial in trials}


def started(errors):
    return [line.split()[-1] for line in errors.splitlines() if line.startswith("[")]


@pytest.mark.slow
def test_two_workers_one_of_them_killed_run_each_trial_once(command, sweep_file, mlp_run, names_file, tmp_path):
    folder, names = tmp_path / "runs", [f"learning_rate={r},seed={s}" for r in (0.03, 0.001) for s in (0, 1)]
    arguments = ["sweep", f"--sweep={sweep_file}", f"--workdir={folder}"]
    other = [sys.executable, "-m", "octavo", *arguments, "--worker=1/2"]
    with subprocess.Popen(other, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        killed = subprocess.run([sys.executable, "-c", KILLED_WORKER, sweep_file, folder], cwd=ROOT)
        assert killed.returncode == -signal.SIGKILL
        assert [Outcome.read(as_folder(folder / name)) is None for name in names[::2]] == [False, True]
        before = snapshot(folder / names[0])
        status, _, errors = command(*arguments, "--worker=0/2")
        other_errors = process.communicate()[1]
    assert (status, process.returncode) == (0, 0), other_errors
    assert (started(errors), started(other_errors)) == ([names[2]], names[1::2])
    assert snapshot(folder / names[0]) == before
    assert sorted(path.name for path in folder.iterdir()) == sorted(names)
    for name in names:
        assert [record["step"] for record in read_metrics(as_folder(folder / name))] == [5, 10, 15, 20, 25, 30]
    alone = octavo.train(mlp_config(names_file, QUICK | {"optimizer.learning_rate": 0.001}), tmp_path / "alone")
    assert_identical(octavo.load(folder / names[2]).variables, alone.variables)
    assert_identical(octavo.load(folder / names[0]).variables, mlp_run.variables)

    before = snapshot(folder)
    status, output, errors = command(*arguments)
    assert (status, started(errors), snapshot(folder)) == (0, [], before)
    assert "4 finished" in errors
    assert "±" in output


def test_a_diverged_trial_is_recorded_and_trials_share_their_program(names_file, tmp_path, monkeypatch):
    config, over = mlp_config(names_file, QUICK), Sweep(grid={"optimizer.learning_rate": [1e38, 0.03, 0]})
    monkeypatch.setattr(chunks, "_programs", {})
    assert list(statuses(sweep(config, over, tmp_path)).values()) == ["diverged", "finished", "finished"]
    assert len(chunks._programs) == 1
    frozen = [
        r["validation/loss"]
        for r in read_metrics(as_folder(tmp_path / "learning_rate=0,seed=0"))
        if r["step"] % 15 == 0
    ]
    assert frozen[0] == frozen[1]
    before = snapshot(tmp_path)
    sweep(config, over, tmp_path)
    assert snapshot(tmp_path) == before
    with pytest.raises(octavo.UserError, match=r"(?s)learning_rate=1e38.*steps: 30 -> 60"):
        sweep(mlp_config(names_file, QUICK | {"steps": 60}), over, tmp_path)


def test_a_stopped_or_busy_trial_is_left_and_later_finished_and_scored(names_file, tmp_path):
    config, folder, grid = mlp_config(names_file, QUICK), tmp_path / "runs", {"seed": [0, 1]}
    stopped = sweep(config, Sweep(grid=grid), folder, observer=StopAt(10))
    assert statuses(stopped) == {"seed=0": "unfinished", "seed=1": "not started"}
    with lock(stopped[0].folder):
        assert statuses(sweep(config, Sweep(grid=grid), folder)) == {"seed=0": "failed", "seed=1": "finished"}

    task = write_items(tmp_path / "pairs.jsonl", [{"sentence_good": "bada", "sentence_bad": "kkkk"}])
    for trial in sweep(config, Sweep(grid=grid, test=True, tasks=[task]), folder):
        scores = Outcome.read(trial.folder).scores
        assert scores["test/loss"] == octavo.evaluate(trial.folder, "test")["test"].loss
        assert scores["pairs/accuracy"] == 1
    namesake = write_items(tmp_path / "v2/pairs.jsonl", [{"sentence_good": "kkkk", "sentence_bad": "bada"}])
    sweep(config, Sweep(grid=grid, tasks=[namesake]), folder)
    assert [compare(folder, tasks=[path])[0].metrics["pairs/accuracy"].mean for path in (task, namesake)] == [1, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=data.path={names},nowhere.txt"], "nowhere.txt"),
        (["--grid=model.vocab_size=100,3"], "Trial learning_rate=0.03,vocab_size=3,seed=0"),
        (["--grid=mesh.data=1,7"], "does not fit"),
        (["--grid=data.test_fraction=0.1,0", "--test"], "no test split"),
        (["--grid=steps=10,ten"], "must be int, not 'ten'"),
        (["--grid=steps=10,", "20"], "no spaces"),
        (["--grid=steps=1:5"], "--search"),
        (["--search=steps=5:1"], "low to high"),
        (["--task={task}"], "the vocabulary has no ['?']"),
        (["--worker=2/2"], "from 0 to N - 1"),
        (["--sampler=optuna"], "--search"),
        (["--draws=3"], "--search"),
        (["--search_seed=3"], "--search"),
        (["--skip_unknown"], "--task"),
    ],
)
def test_a_mistake_in_any_trial_stops_all_before_the_first(command, sweep_file, names_file, tmp_path, flags, message):
    task = write_items(tmp_path / "pairs.jsonl", [{"sentence_good": "bada", "sentence_bad": "?"}])
    flags = [flag.format(names=names_file, task=task) for flag in flags]
    status, output, errors = command("sweep", f"--sweep={sweep_file}", f"--workdir={tmp_path}/runs", *flags)
    assert (status, output) == (2, "")
    assert message in errors
    assert not (tmp_path / "runs").exists()


def test_a_dry_run_lists_the_trials_whatever_cluster_the_environment_names(command, sweep_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")  # Incomplete, so joining would be refused.
    status, output, _ = command("sweep", f"--sweep={sweep_file}", "--grid=seed=5", "--dry_run", "--json")
    folders = [tmp_path / f"runs/mine-sweep/learning_rate={rate},seed=5" for rate in (0.03, 0.001)]
    assert (status, json.loads(output)) == (0, [{"folder": str(f), "status": "not started"} for f in folders])
    assert not (tmp_path / "runs").exists()


def test_flags_add_to_a_sweep_file_and_name_its_own_parts(command, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("octavo.commands.sweep.sweep", lambda config, over, *_, **__: seen.append(over) or [])
    (file := tmp_path / "gated.py").write_text(
        (ROOT / "examples/gated_attention.py").read_text().replace("Gated()}", 'Gated(), "model.overrides": [FIRST]}')
        + "FIRST = octavo.Override(layers=(0,))\n"
        + "def get_sweep(): return octavo.Sweep(search={'seed': [0, 1]}, draws=3, test=True, tasks=['a'])\n"
    )
    grid = ["model.attention=Attention,Gated", "model.overrides.0.attention=None,Gated"]
    status, _, errors = command("sweep", f"--sweep={file}", "--grid", *grid, "--search_seed=7", "--task=b", "--task=c")
    assert status == 0, errors
    (over,) = seen
    assert (over.draws, over.search_seed, over.test, over.tasks) == (3, 7, True, ["a", "b", "c"])
    names = [[type(part).__name__ for part in axis] for axis in over.grid.values()]
    assert names == [["Attention", "Gated"], ["NoneType", "Gated"]]


def test_optuna_prunes_and_its_workers_learn_from_each_other(adaptive, names_file, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptive, "RANDOM_DRAWS", 1)
    config = mlp_config(names_file, QUICK)
    search = {"optimizer.learning_rate": Range(1e-6, 0.03, log=True)}
    over = Sweep(search=search, grid={"seed": [0, 1]}, draws=3, sampler="optuna")
    drawn = adaptive.Search(Space(config, over), as_folder(tmp_path)).folder
    drawn.mkdir(parents=True)
    for number, rate in enumerate([0.03, 1e-6]):
        (drawn / f"{number}.json").write_text(json.dumps({"optimizer.learning_rate": rate}))
    assert [trial.status for trial in sweep(config, over, tmp_path, worker=(0, 3))] == ["finished"] * 2 + [
        "not started"
    ] * 2
    trials = sweep(config, over, tmp_path, worker=(1, 3))
    assert [trial.status for trial in trials] == ["finished", "finished", "pruned"]
    assert read_metrics(trials[2].folder)[-1]["step"] == 15
    assert [(row.seeds, row.count("pruned")) for row in compare(tmp_path)] == [([0, 1], 0), ([], 1)]
    before = snapshot(tmp_path)
    assert sweep(config, over, tmp_path, worker=(1, 3)) == trials
    assert snapshot(tmp_path) == before


def test_optuna_closes_in_on_the_best_value(adaptive, names_file, tmp_path):
    """The trials are stand-ins whose loss is their distance from a weight decay of 0.8."""
    over = Sweep(search={"optimizer.weight_decay": Range(0, 1)}, draws=30, sampler="optuna")
    search, losses = adaptive.Search(Space(mlp_config(names_file), over), as_folder(tmp_path)), []
    for number in range(30):
        for trial, _ in search.plan(number):
            losses.append(abs(trial.config.optimizer.weight_decay - 0.8))
            (folder := tmp_path / trial.name).mkdir(exist_ok=True)
            (folder / "metrics.jsonl").write_text(json.dumps({"step": 30, "validation/loss": losses[-1]}))
            Outcome("finished", 30).write(as_folder(folder))
    assert sorted(losses[10:])[10] < 0.15  # The median of random draws is 0.3.


def sweep_in_bucket(names_file):
    config, over = mlp_config(names_file, QUICK | {"steps": 5}), Sweep(grid={"seed": [0, 1]})
    steps = [statuses(sweep(config, over, f"{BUCKET}/sweep", worker=(index, 2))) for index in (0, 1)]
    return [list(step.values()) for step in steps], [row.seeds for row in compare(f"{BUCKET}/sweep")]


def test_workers_share_a_bucket(names_file):
    assert with_bucket(sweep_in_bucket, names_file) == ([["finished", "not started"], ["finished"] * 2], [[0, 1]])


def test_a_workdir_that_cannot_be_written_is_a_mistake_and_no_failed_trial(command, names_file):
    status, _, errors = command("sweep", "--config=mlp", "--grid", "seed=0", f"--workdir={names_file}/sweep")
    assert (status, "Cannot write" in errors) == (2, True)
