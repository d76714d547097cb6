"""`octavo.compare`. A setting is a config up to its seed."""

import json
import logging
import math
import os
import statistics
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_core.errors import require, suggest
from lm_core.inference.tasks import Task, read_tasks
from lm_core.runs.code import Code
from lm_core.settings import OWN
from lm_core.storage.paths import PathLike
from lm_core.training.resuming import HARMLESS
from octavo.comparison.runs import Result, find_runs, read_result, with_scores
from octavo.config_files import load_config
from octavo.sweeps.outcome import Evaluation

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
    ranked_by: str
    """The validation loss, or its bits per byte where the rows' tokenizers differ."""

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
    pool_code: bool = False,
    needs: Sequence[str] = (),
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Row]:
    """One row per setting among these runs and sweeps, by rising validation loss. It changes nothing in them.

    Scores that a sweep recorded are always there. `test` and `tasks` score the runs that lack them.
    `configs` are the files that define parts of your own, which only scoring needs.
    Runs of different code are different settings, unless you `pool_code`.
    `needs` names metrics or settings to be used later, so that a misspelt one is refused before any scoring.
    """
    for config in configs:
        load_config(config)
    evaluation = Evaluation(test, read_tasks(tasks), skip_unknown)
    runs = find_runs([folders] if isinstance(folders, str | os.PathLike) else folders)
    results = [read_result(folder) for folder in runs]
    known = {name: None for result in results for name in (*result.metrics, *_settings(result), *evaluation.metrics)}
    for name in set(needs) - {"active_parameters", "total_parameters"}:
        require(name in known, f"These runs have no metric or setting {name!r}. {suggest(name, known)}")
    for done, result in enumerate(results):
        on_progress(done, len(results))
        results[done] = with_scores(result, evaluation)

    ignored = _incidental_settings(results) | ({"code"} if pool_code else set())
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(_identity(result, ignored), []).append(result)
    differences, ranked_by = _differences([group[0] for group in groups.values()], ignored), _fair_metric(results)
    rows = [_pool(group, settings, ranked_by) for group, settings in zip(groups.values(), differences, strict=True)]
    return sorted(rows, key=lambda row: row.metrics.get(ranked_by, (math.inf,))[0])


def _fair_metric(results: list[Result]) -> str:
    """What to rank these runs by. Warns of what no metric makes up for."""
    versions = Counter(name for name, _ in {part for result in results for part in result.scored.items()})
    for name in (name for name, count in versions.items() if count > 1):
        log.warning("These runs were scored on different tasks named %r. Pass one as --task to score all on it.", name)
    if len({result.tokenizer_fingerprint for result in results}) > 1:
        log.warning("These runs have different tokenizers. Bits per byte compares them, if their text is the same.")
        return "validation/bits_per_byte"
    if len({result.corpus_fingerprint for result in results}) > 1:
        log.warning("These runs differ in their data or splits, so their losses may not be comparable.")
    return "validation/loss"


def _settings(result: Result, ignored: Set[str] = frozenset()) -> dict[str, Any]:
    settings = {name: value for name, value in result.settings.items() if value != "Override"}
    settings["code"] = " then ".join(getattr(code, "fingerprint", code) for code in result.code)
    return {name.removesuffix(".type"): value for name, value in settings.items() if name not in {"seed", *ignored}}


def _identity(result: Result, ignored: Set[str]) -> str:
    """The data is known by its content: machines may keep it in different places."""
    return json.dumps(_settings(result, ignored) | {"data.path": result.corpus_fingerprint}, sort_keys=True)


def _incidental_settings(results: list[Result]) -> set[str]:
    """Those that change no result, such as `log_every`. One that varies within a seed was swept, and counts."""
    incidental = set(HARMLESS) - {"eval_tokens", "data.path"}
    first: dict[tuple[str, int], dict[str, Any]] = {}
    swept: set[str] = set()
    for result in results:
        settings = _settings(result)
        twin = first.setdefault((_identity(result, incidental), result.settings["seed"]), settings)
        swept |= {name for name in incidental if settings.get(name) != twin.get(name)}
    return incidental - swept


def _differences(results: list[Result], ignored: Set[str]) -> list[dict[str, Any]]:
    """A setting that only one kind of model has is no difference: the kind says it all."""
    paths = {result.corpus_fingerprint: result.settings["data.path"] for result in results}
    rows = [_settings(result, ignored) | {"data.path": paths[result.corpus_fingerprint]} for result in results]
    if len(set(map(json.dumps, rows))) < len(rows):  # A file changed between two runs.
        for row, result in zip(rows, results, strict=True):
            row["data.content"] = result.corpus_fingerprint[:8]
    if (
        "code" not in ignored
        and not _report_changed_code(results)
        and len({json.dumps(row | {"code": ""}) for row in rows}) == len(rows)
    ):
        rows = [row | {"code": ""} for row in rows]
    names = dict.fromkeys(name for row in rows for name in row)
    differing = [
        name for name in names if len({json.dumps(row.get(name)) for row in rows if _could_have(row, name, rows)}) > 1
    ]
    return [{name: row[name] for name in differing if name in row} for row in rows]


def _could_have(row: dict[str, Any], name: str, rows: list[dict[str, Any]]) -> bool:
    """Whether `row` has the setting, or lacks it for another reason than that its part is of another kind."""
    owner = name
    while owner and owner not in row:
        owner = owner.rpartition(".")[0]
    return owner == name or all(other.get(owner, row.get(owner)) == row.get(owner) for other in rows if name in other)


def _report_changed_code(results: list[Result]) -> bool:
    """Whether any file or part has two versions. That other parts use other files is no change."""
    versions: dict[str, set[str]] = {}
    for code in (code for result in results for code in result.code):
        recorded = code.digests if isinstance(code, Code) else {}
        for name, value in {**recorded, "the commit of a run of format 1": "" if recorded else str(code)}.items():
            versions.setdefault(name.removeprefix(OWN), set()).add(value)
    if changed := [name for name, values in versions.items() if len(values) > 1]:
        log.warning("These runs differ in their code: %s. --pool_code pools them all the same.", ", ".join(changed))
    return bool(changed)


def _pool(results: list[Result], settings: dict[str, Any], ranked_by: str) -> Row:
    finished: dict[int, Result] = {}
    runs = []
    for result in sorted(results, key=lambda result: (result.settings["seed"], -len(result.metrics))):
        seed = result.settings["seed"]
        # The same seed twice is one sample, and would shrink the spread.
        is_repeat = result.status == "finished" and finished.setdefault(seed, result) is not result
        runs.append(RunStatus(str(result.folder), seed, "repeat" if is_repeat else result.status, result.step))
    metrics = {}
    for name in dict.fromkeys(name for result in finished.values() for name in result.metrics):
        values = [result.metrics.get(name, math.nan) for result in finished.values()]
        if all(map(math.isfinite, values)):
            metrics[name] = Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)
    return Row(settings, *results[0].parameters, metrics, runs, ranked_by)
