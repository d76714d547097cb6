"""Whether a run's settings let it learn, and how often it reads its data."""

import logging

from lm_core.config import Config
from lm_core.data.store import Corpus
from lm_core.errors import require
from lm_core.optimizer import OptimizerConfig

log = logging.getLogger(__name__)

SHORT_RUN = 100
"""Up to this many steps at a rate of 0 are of use: to time a step, or to convert a model."""
ADAMW_RATE = 2e-3
"""A good first rate for a small transformer."""
SMALL_SGD_STEP, SHORT_SGD_PATH = 0.01, 100
"""Bounds on the distance that clipped SGD can move all the weights together, in one step and in the whole run."""


def require_learning(config: Config) -> None:
    """For a new run. One that has started may always go on."""
    optimizer, kind = config.optimizer, type(config.optimizer)
    if kind.build is not OptimizerConfig.build or kind.rate_schedule is not OptimizerConfig.rate_schedule:
        return
    peak = min(optimizer.learning_rate, optimizer.learning_rate if optimizer.max_rate is None else optimizer.max_rate)
    require(
        peak or config.steps <= SHORT_RUN,
        f"optimizer.{'max_rate' if optimizer.learning_rate else 'learning_rate'} is 0, so {config.steps:,} steps would "
        f"learn nothing. Raise it, or set steps to at most {SHORT_RUN}.",
    )
    if kind.direction is not OptimizerConfig.direction:
        return
    if optimizer.name == "sgd" and optimizer.clip_norm and peak:
        step = peak * optimizer.clip_norm
        require(
            step >= SMALL_SGD_STEP or step * config.steps >= SHORT_SGD_PATH,
            f"SGD would learn almost nothing at optimizer.learning_rate={peak:g} with clip_norm={optimizer.clip_norm:g}"
            ". That is a rate for AdamW or Muon, which scale their updates up.\n"
            f"Start from --config.optimizer.learning_rate={0.5 / optimizer.clip_norm:.3g} "
            "--config.optimizer.weight_decay=0. In a sweep, give each optimizer its own rate, as a labelled group of "
            "settings. To keep this rate, set optimizer.clip_norm=None.",
        )
    is_tuned = (optimizer.muon_momentum, optimizer.muon_iterations) != (kind.muon_momentum, kind.muon_iterations)
    if optimizer.name == "adamw" and is_tuned and peak > 2 * ADAMW_RATE:  # A narrow model does train at Muon's rate.
        log.warning(
            "This config was tuned for Muon, and AdamW may stall at its rate of %g. Start from "
            "--config.optimizer.learning_rate=%g. To compare the two fairly, sweep the rate of each.",
            *(peak, ADAMW_RATE),
        )


def epochs(config: Config, corpus: Corpus, step: int) -> dict[str, float]:
    """How many times each source's training split has been read after `step`."""
    tokens_per_weight = step * config.tokens_per_step / sum(source.weight for source in corpus.sources.values())
    return {
        name: tokens_per_weight * source.weight / len(source.splits["train"].stream)
        for name, source in corpus.sources.items()
    }


def log_epochs(config: Config, corpus: Corpus) -> None:
    counts = epochs(config, corpus, config.steps)
    parts = [f"{count:,.2f} epochs{f' of {name}' * (len(counts) > 1)}" for name, count in counts.items()]
    log.info("The whole run reads %s tokens: %s.", f"{config.steps * config.tokens_per_step:,}", ", ".join(parts))
