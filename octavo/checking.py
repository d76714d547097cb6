"""`octavo.check`, and the part of it that `train` runs by itself."""

import logging
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax

from lm_core.backend.caches import until_code_changes
from lm_core.config import Config
from lm_core.contracts import causality, training
from lm_core.contracts.tiny import LENGTH, tiny_model
from lm_core.errors import UserError, require, suggest
from lm_core.model import ModelConfig
from lm_core.storage.paths import PathLike
from octavo.config_files import load_config
from octavo.fingerprints import code_of, code_of_run, is_stock
from octavo.own_code import is_library_file, is_octavos

log = logging.getLogger(__name__)

DEEP = 8
"""Leaks are looked for in this many layers, since an edit may touch only every fourth."""


class Finding(NamedTuple):
    contract: str
    status: Literal["kept", "broken", "not checked"]
    detail: str = ""


def check(config: Config | PathLike, contracts: Sequence[str] = ()) -> list[Finding]:
    """Tests a config's parts at a tiny size, with no data: all of `CONTRACTS`, or those named.

    "meshes" needs several devices. `octavo check` simulates them; in Python, set JAX_NUM_CPU_DEVICES=8.
    """
    config = config if isinstance(config, Config) else load_config(config)
    code_of_run(config)  # It forgets what was traced from earlier code.
    findings = []
    for name in contracts or CONTRACTS:
        require(name in CONTRACTS, f"There is no contract {name!r}. {suggest(name, CONTRACTS)}")
        if name == "meshes" and jax.local_device_count() == 1:
            findings.append(Finding(name, "not checked", "there is only one device. Set JAX_NUM_CPU_DEVICES=8"))
            continue
        problem = _problem(CONTRACTS[name], config)
        findings.append(Finding(name, "broken", problem) if problem else Finding(name, "kept"))
    return findings


def check_before_training(config: Config) -> None:
    """Code that is not stock must not set a record by reading the token that it predicts."""
    if not is_stock(code_of(config.model)):
        _check_model(config.model)
    if not is_octavos(type(config.optimizer)) and (problem := _problem(CONTRACTS["descent"], config)):
        log.warning("In a check of the optimizer, %s.", problem)
    if not is_stock(code_of()) and (problem := training.loss_has_another_gradient()):
        raise UserError(f"Nothing was trained: {problem}.")


def sampling_problem(model: ModelConfig) -> str | None:
    """Why samples would not be the model's own, as when a part reads earlier tokens and keeps no cache."""
    return None if is_stock(code_of(model)) else _decoding_problem(model)


@until_code_changes(64)
def _decoding_problem(model: ModelConfig) -> str | None:
    return _problem(causality.decodes_differently, tiny_model(model, DEEP))


@until_code_changes(64)
def _check_model(model: ModelConfig) -> None:
    log.info("The model's code is not stock. Checking that it does not look ahead.")
    tiny = tiny_model(model, DEEP)
    try:
        problem = causality.looks_ahead(tiny)
    except FloatingPointError as error:
        raise UserError(f"The model cannot be checked for looking ahead: {error} at random weights.") from error
    require(
        not problem,
        f"The model looks ahead: {problem}. Its losses would mean nothing, so it was not trained. "
        "Use only the tokens up to each position, and test that with `octavo check --config=FILE`.",
    )
    # These leave the validation loss honest, and some experiments want them.
    for problem in (causality.looks_across_documents(tiny), causality.looks_across_rows(tiny)):
        if problem:
            log.warning("In this model, %s. Its scores on tasks will depend on how they are batched.", problem)
    if problem := causality.looks_ahead(tiny, training=True):
        log.warning("In training, %s. Trust the validation loss, and not the training loss.", problem)


def _in_both_modes(find: Callable[[ModelConfig, bool], str | None]) -> Callable[[Config], str | None]:
    def contract(config: Config) -> str | None:
        model = tiny_model(config.model, DEEP)
        return find(model, False) or ((problem := find(model, True)) and f"in training, {problem}")

    return contract


def _look_ahead(config: Config) -> str | None:
    near = _in_both_modes(causality.looks_ahead)(config)
    return near or causality.looks_far_ahead(tiny_model(config.model), config.data.seq_len)


def _gradients(config: Config) -> str | None:
    return training.lacks_gradients(training.tiny_config(config)) or training.loss_has_another_gradient()


CONTRACTS: dict[str, Callable[[Config], str | None]] = {
    "look-ahead": _look_ahead,
    "documents": _in_both_modes(causality.looks_across_documents),
    "rows": _in_both_modes(causality.looks_across_rows),
    "decoding": lambda config: causality.decodes_differently(tiny_model(config.model, DEEP)),
    "kernels": lambda config: tiny_model(config.model).check_kernels(LENGTH),
    "gradients": _gradients,
    "descent": lambda config: training.climbs(training.tiny_config(config)),
    "meshes": lambda config: training.meshes_disagree(training.tiny_config(config)),
    "resume": lambda config: training.resumes_differently(training.tiny_config(config)),
}


def _problem(contract: Callable[[Any], str | None], subject: Config | ModelConfig) -> str | None:
    """A part that cannot run here has broken the contract too."""
    try:
        return contract(subject)
    except UserError as error:
        return str(error)
    except Exception as error:
        return _explain(error)


def _explain(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library_file(frame.filename)]
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {str(error).strip().partition(chr(10))[0]}"
