"""Adaptive search with Optuna.

The sweep's folder is the only state. Each draw is written down before it trains, and the study is built afresh from
the draws that have ended, whoever trained them. So there is no database, and a bucket serves as well as a disk.
"""

import json
import logging
import statistics
from collections.abc import Iterator

from etils import epath

from lm_core.errors import UserError
from lm_core.runs.folder import read_metrics
from lm_core.storage.files import entries, write_whole
from octavo.sweeps.names import short_hash
from octavo.sweeps.outcome import Outcome
from octavo.sweeps.space import Draw, Range, ShouldPrune, Space, Trial

try:
    import optuna
except ModuleNotFoundError as error:
    raise UserError("Adaptive search needs Optuna: pip install 'octavo[optuna]'.") from error

log = logging.getLogger(__name__)

RANDOM_DRAWS = 5
"""Draws are random until this many have ended, and none is pruned until this many have finished."""


class Search:
    def __init__(self, space: Space, workdir: epath.Path) -> None:
        self.space, self.workdir = space, workdir
        self.distributions = {key: _distribution(axis) for key, axis in sorted(space.search.items())}
        # Optuna refuses draws from outside its ranges, so each search space has its own folder.
        axes = {key: axis if isinstance(axis, Range) else list(axis) for key, axis in space.search.items()}
        self.folder = workdir / ".draws" / short_hash(f"{sorted(axes.items())} {space.sweep.search_seed}")
        self.drawn: dict[int, Draw] = {}
        self.ended: dict[int, optuna.trial.FrozenTrial] = {}

    def plan(self, number: int) -> Iterator[tuple[Trial, ShouldPrune | None]]:
        """The trials of one draw, to be run in turn. The first decides whether the rest are worth it."""
        study, draw = self._study(number), self._draws().get(number)
        if draw is None:
            asked = study.ask(self.distributions).params
            draw = {
                key: axis.tidy(asked[key]) if isinstance(axis, Range) else asked[key]
                for key, axis in self.space.search.items()
            }
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(self.folder / f"{number}.json", json.dumps(draw))
        try:
            first, *rest = self.space.trials(draw)
        except UserError as error:
            log.warning("Draw %d is skipped. %s", number, error)
            return
        study.enqueue_trial(draw)
        running = study.ask(self.distributions)

        def should_prune(step: int, loss: float) -> bool:
            running.report(loss, _progress(step, first))
            return running.should_prune()

        yield first, should_prune
        outcome = Outcome.read(self.workdir / first.name)
        if outcome and outcome.status == "finished":
            yield from ((trial, None) for trial in rest)

    def trials_so_far(self) -> list[Trial]:
        """The trials of every worker's draws, except those cancelled because their draw was pruned or diverged."""
        trials = {}
        for draw in self._draws().values():
            for trial in self._trials_to_run(draw):
                trials[trial.name] = trial
        return list(trials.values())

    def _trials_to_run(self, draw: Draw) -> list[Trial]:
        try:
            trials = self.space.trials(draw)
        except UserError:
            return []
        outcome = Outcome.read(self.workdir / trials[0].name)
        return trials[:1] if outcome and outcome.status != "finished" else trials

    def _draws(self) -> dict[int, Draw]:
        for path in entries(self.folder):
            if path.stem.isdecimal() and int(path.stem) not in self.drawn:
                self.drawn[int(path.stem)] = json.loads(path.read_bytes())
        return dict(sorted(self.drawn.items()))

    def _study(self, number: int) -> optuna.Study:
        for other, draw in self._draws().items():
            if other not in self.ended and (result := self._result(draw)):
                self.ended[other] = result
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = (self.space.sweep.search_seed * 1_000_003 + number) % 2**32
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_DRAWS, seed=seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=RANDOM_DRAWS),
        )
        study.add_trials(result for _, result in sorted(self.ended.items()))
        return study

    def _result(self, draw: Draw) -> optuna.trial.FrozenTrial | None:
        """A draw's value is its mean validation loss. One that fails counts as pruned, which ranks below any value."""
        trials = self._trials_to_run(draw)
        outcomes = [Outcome.read(self.workdir / trial.name) for trial in trials]
        if not all(outcomes):
            return None
        curves = [self._curve(trial) for trial in trials]
        is_finished = bool(trials) and all(outcome and outcome.status == "finished" for outcome in outcomes)
        return optuna.trial.create_trial(
            params=draw,
            distributions=self.distributions,
            state=optuna.trial.TrialState.COMPLETE if is_finished else optuna.trial.TrialState.PRUNED,
            value=statistics.fmean(curve[max(curve)] for curve in curves) if is_finished else None,
            intermediate_values=curves[0] if curves else {},
        )

    def _curve(self, trial: Trial) -> dict[int, float]:
        records = read_metrics(self.workdir / trial.name)
        return {_progress(r["step"], trial): r["validation/loss"] for r in records if "validation/loss" in r}


def _progress(step: int, trial: Trial) -> int:
    """In millionths of the run, so that only runs at the same point of their schedules are compared."""
    return step * 1_000_000 // trial.config.steps


def _distribution(axis: Range | dict) -> optuna.distributions.BaseDistribution:
    if not isinstance(axis, Range):
        return optuna.distributions.CategoricalDistribution(list(axis))
    if axis.is_whole:
        return optuna.distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return optuna.distributions.FloatDistribution(axis.low, axis.high, log=axis.log)
