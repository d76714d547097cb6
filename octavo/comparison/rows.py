"""`octavo.compare`. A setting is a config up to its seed."""

import json
import logging
import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict

from lm_core.tasks.files import Task, read_tasks
from octavo.comparison.runs import Result, count_parameters, find_runs, read_result
from octavo.config_files import load_config
from octavo.model import PathLike
from octavo.sweeps.outcome import Exam

log = logging.getLogger(__name__)


class Spread(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation over seeds; None for one seed."""


class RunStatus(NamedTuple):
    folder: str
    seed: int
    status: str
    """finished, diverged, pruned, unfinished, or repeat: a second finished run of the same seed."""
    step: int


@dataclass(frozen=True)
class Row:
    settings: dict[str, Any]
    """Those that differ between the rows."""
    active_parameters: int
    total_parameters: int
    metrics: dict[str, Spread]
    """Over the finished runs. A metric that only some of them have is left out."""
    runs: list[RunStatus]

    @property
    def seeds(self) -> list[int]:
        """Those that are pooled."""
        return [run.seed for run in self.runs if run.status == "finished"]

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def to_json(self) -> dict[str, Any]:
        metrics = {name: spread._asdict() for name, spread in self.metrics.items()}
        return vars(self) | {"seeds": self.seeds, "metrics": metrics, "runs": [run._asdict() for run in self.runs]}


def compare(
    folders: PathLike | Sequence[PathLike],
    *,
    test: bool = False,
    tasks: Sequence[PathLike | Task] = (),
    skip_unknown: bool = False,
    configs: Sequence[PathLike] = (),
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Row]:
    """A row for each setting among these runs and sweeps, by rising validation loss. It changes nothing in them.

    Scores that a sweep recorded are always there. `test` and `tasks` score the runs that lack them.
    `configs` are the files that define routers of your own.
    """
    for config in configs:
        load_config(config)
    exam = Exam(test, read_tasks(tasks), skip_unknown)
    runs = find_runs([folders] if isinstance(folders, str | os.PathLike) else folders)
    groups: dict[str, list[Result]] = {}
    for done, folder in enumerate(runs):
        on_progress(done, len(runs))
        result = read_result(folder, exam)
        # The data is known by its content: machines may keep it in different places.
        identity = _settings(result) | {"data.path": result.corpus_fingerprint}
        groups.setdefault(json.dumps(identity, sort_keys=True), []).append(result)

    firsts = [group[0] for group in groups.values()]
    if len({result.corpus_fingerprint for result in firsts}) > 1:
        log.warning("These runs differ in their data, splits or tokenizer, so their losses may not be comparable.")
    rows = [_pool(group, settings) for group, settings in zip(groups.values(), _differences(firsts), strict=True)]
    return sorted(rows, key=lambda row: row.metrics.get("validation/loss", (math.inf,))[0])


def _settings(result: Result) -> dict[str, Any]:
    settings = flatten_dict(result.config.to_json(), sep=".")
    return {name.removesuffix(".type"): value for name, value in settings.items() if name != "seed"}


def _differences(results: list[Result]) -> list[dict[str, Any]]:
    """A setting that only one kind of model has is no difference: the kind says it all."""
    paths = {result.corpus_fingerprint: result.config.data.path for result in results}
    rows = [_settings(result) | {"data.path": paths[result.corpus_fingerprint]} for result in results]
    if len(set(map(json.dumps, rows))) < len(rows):  # A file changed between two runs.
        for row, result in zip(rows, results, strict=True):
            row["data.content"] = result.corpus_fingerprint[:8]
    names = dict.fromkeys(name for row in rows for name in row)
    differing = [name for name in names if len({json.dumps(row[name]) for row in rows if name in row}) > 1]
    return [{name: row[name] for name in differing if name in row} for row in rows]


def _pool(results: list[Result], settings: dict[str, Any]) -> Row:
    finished: dict[int, Result] = {}
    runs = []
    for result in sorted(results, key=lambda result: (result.config.seed, -len(result.metrics))):
        seed = result.config.seed
        # The same seed twice is one sample, and would shrink the spread.
        is_repeat = result.status == "finished" and finished.setdefault(seed, result) is not result
        runs.append(RunStatus(str(result.folder), seed, "repeat" if is_repeat else result.status, result.step))
    metrics = {}
    for name in dict.fromkeys(name for result in finished.values() for name in result.metrics):
        values = [result.metrics.get(name, math.nan) for result in finished.values()]
        if all(map(math.isfinite, values)):
            metrics[name] = Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)
    return Row(settings, *count_parameters(results[0].config.model), metrics, runs)
