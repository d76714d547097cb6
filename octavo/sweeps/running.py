"""`octavo.sweep`: check every trial, then train this worker's share, one after another in this process."""

import dataclasses
import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath

from lm_core.config import Config
from lm_core.errors import Diverged, UserError, require
from lm_core.inference.tasks import read_tasks
from lm_core.runs.folder import is_run
from lm_core.storage.files import as_folder, explaining_write_errors
from lm_core.storage.paths import PathLike, is_bucket
from lm_core.training.observer import Observer
from octavo.config_files import load_config, read_from_file
from octavo.loading import load
from octavo.sweeps.checks import check_trials, keep_revision
from octavo.sweeps.outcome import Evaluation, Outcome
from octavo.sweeps.space import ShouldPrune, Space, Sweep, Trial
from octavo.training import default_workdir, train

log = logging.getLogger(__name__)


class TrialStatus(NamedTuple):
    folder: epath.Path
    status: str
    """finished, diverged, pruned, unfinished or not started; failed if this worker could not train it."""


def sweep(
    config: Config | PathLike,
    over: Sweep | PathLike | None = None,
    workdir: PathLike | None = None,
    *,
    worker: tuple[int, int] = (0, 1),
    dry_run: bool = False,
    observer: Observer | None = None,
) -> list[TrialStatus]:
    """Trains each trial in its own folder under `workdir`, or resumes it. Returns all trials' statuses.

    `config` and `over` may be files; a file with both a `get_config()` and a `get_sweep()` needs naming only once.
    `worker=(i, n)` takes every n-th trial, from trial i on. `observer` follows each trial, and may stop the sweep.
    """
    if not isinstance(config, Config):
        over = over or config
        workdir = workdir or default_sweep_workdir(config if isinstance(over, Sweep) else over)
        config = load_config(config)
    require(over and workdir, "Pass a Sweep, and a workdir: the folder for its runs.")
    over = over if isinstance(over, Sweep) else load_sweep(over or "")
    index, count = worker
    require(0 <= index < count, f"Worker {index}/{count} does not exist: I/N counts from 0 to N - 1.")
    folder = as_folder(workdir or "")
    require(not is_run(folder), f"{folder} is a run. A sweep needs a folder of its own: pass another --workdir.")

    if not dry_run and not is_bucket(folder):
        with explaining_write_errors(folder):
            tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    config = keep_revision(config, folder)
    space, evaluation = Space(config, over), Evaluation(over.test, read_tasks(over.tasks), over.skip_unknown)
    runner = _Runner(folder, evaluation, observer or Observer())
    trials = space.all_trials()
    if over.sampler == "optuna":
        from octavo.sweeps.adaptive import Search

        search = Search(space, folder)
        check_trials(trials, folder, evaluation)  # Random draws stand in for those that are yet to be made.
        check_trials(search.trials_so_far(), folder, evaluation)
        for number in () if dry_run else range(index, space.draws, count):
            if not runner.run_all(search.plan(number), f"draw {number + 1}/{space.draws}"):
                break
        return runner.statuses(search.trials_so_far())

    check_trials(trials, folder, evaluation)
    for number in () if dry_run else range(index, len(trials), count):
        if not runner.run_all([(trials[number], None)], f"{number + 1}/{len(trials)}"):
            break
    return runner.statuses(trials)


def load_sweep(name: PathLike) -> Sweep:
    """What the `get_sweep()` of a file, or of a bundled config, returns."""
    return read_from_file(name, "get_sweep", Sweep)


def default_sweep_workdir(name: PathLike) -> str:
    return f"{default_workdir(Path(name))}-sweep"


@dataclasses.dataclass
class _Runner:
    workdir: epath.Path
    evaluation: Evaluation
    observer: Observer
    failed: set[str] = dataclasses.field(default_factory=set)

    def run_all(self, trials: Iterable[tuple[Trial, ShouldPrune | None]], position: str) -> bool:
        """Returns whether the sweep goes on."""
        for trial, should_prune in trials:
            outcome = Outcome.read(self.workdir / trial.name)
            if outcome and (outcome.status != "finished" or self.evaluation.is_answered_by(outcome.scored)):
                continue
            log.info("[%s] %s", position, trial.name)
            try:
                self._run(trial, should_prune, outcome)
            except (UserError, jax.errors.JaxRuntimeError) as error:  # Another trainer has it, or it is too large.
                log.warning("This trial is left for next time. %s", error)
                self.failed.add(trial.name)
            if self.observer.should_stop():
                return False
        return True

    def _run(self, trial: Trial, should_prune: ShouldPrune | None, earlier: Outcome | None) -> None:
        folder, steps = self.workdir / trial.name, trial.config.steps
        pruner = _Pruner(self.observer, should_prune)
        try:
            model = load(folder, step=steps) if earlier else train(trial.config, folder, observer=pruner)
        except Diverged as error:
            log.warning("Diverged at step %d. The sweep goes on.", error.step)
            Outcome("diverged", error.step).write(folder)
            return
        if pruner.stopped_at is None:
            scores, scored = (earlier.scores, earlier.scored) if earlier else ({}, {})
            scores, scored = scores | self.evaluation.score(model), scored | self.evaluation.parts
            Outcome("finished", steps, scores, scored).write(folder)
        elif pruner.is_pruned:
            log.info("Pruned at step %d.", pruner.stopped_at)
            Outcome("pruned", pruner.stopped_at).write(folder)

    def statuses(self, trials: Sequence[Trial]) -> list[TrialStatus]:
        def status(folder: epath.Path) -> str:
            if folder.name in self.failed:
                return "failed"
            outcome = Outcome.read(folder)
            return outcome.status if outcome else "unfinished" if is_run(folder) else "not started"

        return [TrialStatus(folder, status(folder)) for folder in (self.workdir / trial.name for trial in trials)]


@dataclasses.dataclass
class _Pruner(Observer):
    """Passes a trial's progress on, and stops it if `should_prune` says so."""

    observer: Observer
    should_prune: ShouldPrune | None
    is_pruned: bool = False
    stopped_at: int | None = None

    def on_start(self, config: Config, step: int) -> None:
        self.steps = config.steps
        self.observer.on_start(config, step)

    def on_progress(self, step: int, metrics: dict[str, Any]) -> None:
        if self.should_prune and "validation/loss" in metrics and step < self.steps:
            self.is_pruned = self.should_prune(step, metrics["validation/loss"])
        self.observer.on_progress(step, metrics)

    def should_stop(self) -> bool:
        return self.observer.should_stop() or self.is_pruned

    def on_stop(self, step: int) -> None:
        self.stopped_at = step
        if not self.is_pruned:
            self.observer.on_stop(step)
