"""Finding runs, and reading what each one reached."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from etils import epath

from lm_core.config import Config
from lm_core.data.coverage import is_lossless
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError, require
from lm_core.runs.code import Code
from lm_core.runs.folder import is_run, made_by, read_metrics, read_record
from lm_core.settings import flatten_settings
from lm_core.storage.files import as_folder, entries
from lm_core.storage.paths import PathLike
from octavo.loading import load
from octavo.sweeps.outcome import Evaluation, Outcome

log = logging.getLogger(__name__)

Status = Literal["finished", "diverged", "pruned", "unfinished"]

DEPTH = 2
"""Runs are looked for this far below a folder: `runs/`, then a sweep, then a trial."""


@dataclass(frozen=True)
class Result:
    folder: epath.Path
    settings: dict[str, Any]
    """By dotted name."""
    code: tuple[Code | str, ...]
    """Each version that trained it, in order. A run of format 1 has only the name of its commit."""
    parameters: tuple[int, int]
    """Those that a token uses, and all."""
    corpus_fingerprint: str
    tokenizer_fingerprint: str
    status: Status
    step: int
    metrics: dict[str, float]
    """Empty unless it finished."""
    scored: dict[str, str] = field(default_factory=dict)


def find_runs(folders: Iterable[PathLike]) -> list[epath.Path]:
    found: list[epath.Path] = []
    for folder in map(as_folder, folders):
        runs = list(_runs_in(folder, DEPTH))
        require(runs, f"{folder} is not a run folder, and holds none.")
        found += runs
    return list(dict.fromkeys(found))


def _runs_in(folder: epath.Path, depth: int) -> Iterator[epath.Path]:
    if is_run(folder):
        yield folder
    elif depth:
        for child in entries(folder):
            if not child.name.startswith("."):
                yield from _runs_in(child, depth - 1)


def read_result(folder: epath.Path) -> Result:
    record, records, outcome = read_record(folder), read_metrics(folder), Outcome.read(folder)
    settings, parameters = _describe(record)
    versions = (
        Code.from_json(part["code"]) if part.get("code") else made_by(part) for part in [*record["earlier"], record]
    )
    code = tuple({getattr(version, "fingerprint", version): version for version in versions}.values())
    fingerprints = record["corpus_fingerprint"], record["tokenizer_fingerprint"]
    result = functools.partial(Result, folder, settings, code, parameters, *fingerprints)
    step = records[-1]["step"] if records else 0
    if outcome and step > outcome.step:  # Somebody has trained it further since.
        outcome = None
    if outcome and outcome.status == "diverged":
        return result("diverged", outcome.step, {})
    if step < settings["steps"]:
        return result("pruned" if outcome and outcome.status == "pruned" else "unfinished", step, {})
    metrics = _logged(records, settings) | (outcome.scores if outcome else {})
    if record["format_version"] == 1 and _credits_lost_text(folder, metrics):
        log.warning("%s logged bits per byte with no charge for lost text. It is left out; `eval` gives it.", folder)
        metrics = {name: value for name, value in metrics.items() if not name.endswith("/bits_per_byte")}
    return result("finished", step, metrics, outcome.scored if outcome else {})


def with_scores(result: Result, evaluation: Evaluation) -> Result:
    if result.status != "finished" or evaluation.is_answered_by(result.scored):
        return result
    try:
        scores = evaluation.score(load(result.folder, step=result.step))
    except UserError as error:
        raise UserError(f"{result.folder}: {error}") from error
    return replace(result, metrics=result.metrics | scores, scored=result.scored | evaluation.parts)


def _credits_lost_text(folder: epath.Path, metrics: dict[str, float]) -> bool:
    """Format 1 counted the bytes of an unknown word as predicted."""
    return "validation/unknown_share" not in metrics and not is_lossless(Tokenizer.load(folder))


def _logged(records: list[dict[str, Any]], settings: dict[str, Any]) -> dict[str, float]:
    """The last step's figures, and the time spent in training steps, without compiling, validating or saving."""
    metrics = {name: value for name, value in records[-1].items() if isinstance(value, int | float) and name != "time"}
    metrics["validation/best_loss"] = min(record.get("validation/loss", math.inf) for record in records)
    if timed := [record for record in records if "tokens_per_second" in record]:
        # A run that branched from another did not start at step 0.
        ends = [max(0, timed[0]["step"] - settings["log_every"]), *(record["step"] for record in timed)]
        tokens = np.diff(ends) * settings["batch_size"] * settings["data.seq_len"]
        metrics["seconds"] = float(np.sum(tokens / [record["tokens_per_second"] for record in timed]))
        metrics["tokens_per_second"] = float(tokens.sum() / metrics["seconds"])
    return metrics


def _describe(record: dict[str, Any]) -> tuple[dict[str, Any], tuple[int, int]]:
    """A run's settings and parameter counts. Settings that are newer than the run get their defaults."""
    try:
        config = Config.from_json(record["config"])
    except UserError:  # It was made by code that is not here.
        if "parameters" not in record:
            raise
        return flatten_settings(record["config"]), (record["parameters"]["active"], record["parameters"]["total"])
    counts = record.get("parameters") or {
        "active": config.model.active_parameters,
        "total": config.model.total_parameters,
    }
    return flatten_settings(config.to_json()), (counts["active"], counts["total"])
