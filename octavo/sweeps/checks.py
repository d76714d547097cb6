"""Whatever would refuse a trial refuses the sweep, before the first one starts."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence

from etils import epath

from lm_core.config import Config
from lm_core.data import report
from lm_core.data.config import DataConfig
from lm_core.errors import UserError, require
from lm_core.inference.accuracy import known_items
from lm_core.runs.folder import count_tokens, is_run, read_record, require_run_or_empty
from lm_core.storage.files import entries
from lm_core.training.resuming import HARMLESS, differences
from octavo.sweeps.outcome import Evaluation
from octavo.sweeps.space import Trial
from octavo.training import checked_plan


def keep_revision(config: Config, workdir: epath.Path) -> Config:
    """`config` with the data revision of the trials in `workdir`, so that those yet to start get the same splits."""
    first = next(filter(is_run, entries(workdir)), None)
    if first is None or DataConfig.from_json(read_record(first)["config"]["data"]).revision > 1:
        return config
    return dataclasses.replace(config, data=dataclasses.replace(config.data, revision=1))


@contextlib.contextmanager
def _saying_each_line_once() -> Iterator[None]:
    """Most trials share their corpus."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    report.log.addFilter(is_new)
    try:
        yield
    finally:
        report.log.removeFilter(is_new)


@_saying_each_line_once()
def check_trials(trials: Sequence[Trial], workdir: epath.Path, evaluation: Evaluation) -> None:
    require(not workdir.is_file(), f"{workdir} is a file. Pass a folder as --workdir.")
    resolved: dict[Config, tuple[Config, str]] = {}
    for trial in trials:
        setting = dataclasses.replace(trial.config, seed=0)
        try:
            if setting not in resolved:
                resolved[setting] = _check_setting(setting, workdir, evaluation, not is_run(workdir / trial.name))
            _check_folder(trial, workdir / trial.name, *resolved[setting])
        except UserError as error:
            raise UserError(f"Trial {trial.name}: {error}") from error


def _check_setting(config: Config, workdir: epath.Path, evaluation: Evaluation, is_new: bool) -> tuple[Config, str]:
    """The config as a new run would record it, and its corpus's fingerprint."""
    fresh = checked_plan(config, workdir / ".no-such-run", is_new=is_new)
    has_test = "test" in count_tokens(fresh.corpus)
    require(
        has_test or not evaluation.test, "its corpus has no test split. Set data.test_fraction, or leave out --test."
    )
    for task in evaluation.tasks:
        known_items(fresh.corpus.tokenizer, task, evaluation.skip_unknown)
    return fresh.config, fresh.corpus.fingerprint


def _check_folder(trial: Trial, folder: epath.Path, resolved: Config, fingerprint: str) -> None:
    """A name holds only what is swept, so a folder of that name may be from a sweep of another config."""
    require_run_or_empty(folder)
    if not is_run(folder):
        return
    record = read_record(folder)
    ignored = HARMLESS | {"seed"} | ({"model.dtype"} if trial.config.model.dtype == "auto" else set())
    changes = [
        line for name, line in differences(Config.from_json(record["config"]), resolved).items() if name not in ignored
    ]
    if record["corpus_fingerprint"] != fingerprint:
        changes.append("  the data's content or its tokenizer")
    remedy = "To go on with this sweep, undo that. For a new one, pass another --workdir."
    require(not changes, "\n".join([f"the run in {folder} has other settings:", *changes, remedy]))
