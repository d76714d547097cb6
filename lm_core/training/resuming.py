"""Which changes a run can go on with."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Iterable

from lm_core.config import Config
from lm_core.data.config import LEARNED_TOKENIZERS, PATH_SETTINGS, DataConfig
from lm_core.data.prepare import gives_corpus, open_corpus
from lm_core.data.store import Corpus
from lm_core.errors import UserError, require
from lm_core.runs.folder import Run, count_tokens, is_run, read_record, read_run
from lm_core.settings import flatten_settings
from lm_core.storage.files import as_folder

log = logging.getLogger(__name__)

SPENT_RATE = 0.009
"""Of the peak. Two drops to a tenth stay above it."""
HARMLESS = {
    *("log_every", "eval_every", "eval_tokens", "sample_every", "profile_step"),
    *("checkpoint_every", "checkpoint_seconds", "keep_every"),
    *("mesh.data", "mesh.fsdp", "mesh.expert", "model.remat", "model.kernel"),
    *(f"data.{name}" for name in PATH_SETTINGS),  # The data is compared by its content.
}


def differences(before: Config, after: Config) -> dict[str, str]:
    """A line for each setting that differs, by its dotted name."""
    old, new = (flatten_settings(config.to_json()) for config in (before, after))
    return {
        name: f"  {name}: {old.get(name)!r} -> {new.get(name)!r}"
        for name in old | new
        if old.get(name) != new.get(name)
    }


def continue_config(run: Run, config: Config, step: int) -> Config:
    """The resolved config with which `run` goes on after `step`. Refuses one that would make it another run."""
    # Settings that were recorded after this checkpoint, such as a mistyped `steps`, have trained nothing that is kept.
    for earlier in reversed(read_record(run.folder)["earlier"]):
        if earlier["until_step"] >= step:
            run = dataclasses.replace(run, config=Config.from_json(earlier["config"]))
    stored = run.config
    config = _fill_in(config, run)
    changes = differences(stored, config)
    allowed = HARMLESS | ({"steps"} if config.steps > stored.steps else set())
    allowed |= {"data.tokenizer"} if _has_tokenizer_file(config) else set()
    if changes.keys() - allowed:
        raise _refusal(run, "settings", (line for name, line in changes.items() if name not in allowed))
    if changes:
        log.info("Going on with changed settings:\n%s", "\n".join(changes.values()))
    return _hold_rate(run, hold_warmup(stored, config, step), step) if "steps" in changes else config


def reopen_corpus(run: Run, config: Config) -> Corpus:
    """The corpus that `run` was trained on. Its own tokenizer reads it, so that a parent or the hub may be gone."""
    paths = [line for name, line in differences(run.config, config).items() if name.startswith("data.")]
    # Revision 1 read some tokenizers' folders differently, so only the stored tokenizer gives its ids again.
    is_from_file = _has_tokenizer_file(config) and config.data.revision > 1
    try:
        corpus = open_corpus(config.data, None if is_from_file else run.tokenizer)
    except UserError as error:
        raise UserError("\n".join([f"Cannot read the data of the run in {run.folder}:", *paths, str(error)])) from error
    if corpus.fingerprint == run.corpus_fingerprint:
        return corpus
    before, after = read_record(run.folder)["corpus_tokens"], count_tokens(corpus)
    lines = [*paths, f"  tokens: {before} -> {after}"] if before != after else [*paths, "  as many tokens, but others"]
    if corpus.tokenizer.fingerprint != run.tokenizer.fingerprint:
        sizes = f"{run.tokenizer.vocab_size} -> {corpus.tokenizer.vocab_size}"
        lines.append(f"  the tokenizer: other tokens or other ids, in a vocabulary of {sizes}")
    raise _refusal(run, "data", lines)


def inherit_revision(config: Config) -> Config:
    """A child on its parent's data keeps the parent's splits. New ones would hold out text that it has trained on."""
    if not config.init_from or not is_run(folder := as_folder(config.init_from)):
        return config
    parent = read_run(folder)
    data = dataclasses.replace(config.data, revision=parent.config.data.revision)
    if data.revision >= config.data.revision:
        return config
    if data.paths != parent.config.data.paths and not gives_corpus(data, parent.tokenizer, parent.corpus_fingerprint):
        return config
    log.info("This is the parent's data, so the run keeps the parent's splits: data.revision=%d.", data.revision)
    return dataclasses.replace(config, data=data)


def rate_at(config: Config, step: int) -> float:
    """The learning rate of `step`, counted from 1."""
    return float(config.optimizer.rate_schedule(config.steps)(step - 1))


def warmup_steps(config: Config) -> int:
    return round(config.optimizer.warmup * config.steps)


def decayed_rate(config: Config, step: int) -> float | None:
    """The learning rate of `step`, if by then it has come down from its peak."""
    rate = rate_at(config, step)
    has_decayed = step > warmup_steps(config) and rate < config.optimizer.learning_rate * (1 - 1e-6)
    return rate if has_decayed else None


def hold_warmup(before: Config, config: Config, step: int) -> Config:
    """The warm-up is a fraction of `steps`. Where more steps would put `step` back into it, it keeps its length."""
    is_same_share = config.optimizer.warmup == before.optimizer.warmup
    if not is_same_share or config.steps <= before.steps or warmup_steps(config) <= step:
        return config
    length = max(1, warmup_steps(before))
    log.info("The warm-up keeps its length of %d steps.", length)
    return dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, warmup=length / config.steps))


def _has_tokenizer_file(config: Config) -> bool:
    """Like the data, such a file may move, and is compared by its content."""
    name = config.data.tokenizer
    return not config.init_from and name not in LEARNED_TOKENIZERS and os.path.exists(name)


def _fill_in(config: Config, run: Run) -> Config:
    """What is left unset stays as the run has it, whatever this machine would choose."""
    stored, model, optimizer = run.config, config.model, config.optimizer
    dtype = stored.model.dtype if model.dtype == "auto" else model.dtype
    model = dataclasses.replace(model, dtype=dtype, vocab_size=model.vocab_size or stored.model.vocab_size)
    if (held := stored.optimizer.max_rate) is not None and (optimizer.max_rate is None or optimizer.max_rate > held):
        optimizer = dataclasses.replace(optimizer, max_rate=held)
    # The same command resumes a run whose warm-up `hold_warmup` has shortened.
    record = read_record(run.folder)
    was_asked = any(earlier["config"]["optimizer"]["warmup"] == optimizer.warmup for earlier in record["earlier"])
    was_inherited = stored.init_state and 0 < warmup_steps(stored) <= record["parent_step"]
    if optimizer.warmup > stored.optimizer.warmup and (was_asked or was_inherited):
        optimizer = dataclasses.replace(optimizer, warmup=stored.optimizer.warmup)
    if not config.init_from:
        origin = {name: getattr(stored, name) for name in ("init_from", "init_step", "init_state")}
        config = dataclasses.replace(config, **origin)
    model = model.resolve(run.tokenizer.vocab_size, stored.model.attention_window or config.data.seq_len)
    return dataclasses.replace(config, model=model, optimizer=optimizer, data=_fill_in_data(config.data, stored.data))


def _fill_in_data(data: DataConfig, stored: DataConfig) -> DataConfig:
    """A run goes on by the rules that made its tokens and splits, and with its tokenizer, even if that file is gone."""
    if os.path.abspath(os.path.expanduser(data.tokenizer)) == stored.tokenizer:
        data = dataclasses.replace(data, tokenizer=stored.tokenizer)
    return dataclasses.replace(data, revision=stored.revision)


def _hold_rate(run: Run, config: Config, step: int) -> Config:
    """The schedule stretches with `steps`, which would undo a decay. A ceiling keeps it."""
    rate, peak = decayed_rate(run.config, step), config.optimizer.learning_rate
    if (coming := decayed_rate(run.config, step + 1)) is not None:
        flags = [f"--workdir={run.folder}-longer", f"--config.init_from={run.folder}", f"--config.init_step={step}"]
        require(
            coming > SPENT_RATE * peak,
            f"The learning rate of {run.folder} has decayed from {peak:.3g} to {coming:.3g}, so more steps would learn "
            "almost nothing. To branch from it with a new schedule, add these flags to your command:\n"
            f"  {shlex.join(flags)} --config.init_state",
        )
    if rate is None:
        return config
    log.warning(
        "The learning rate has decayed from %.3g to %.3g, and stays at or below that. To warm up again, "
        "start a new run with --config.init_from set to this one.",
        *(peak, rate),
    )
    return dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, max_rate=rate))


def _refusal(run: Run, what: str, lines: Iterable[str]) -> UserError:
    remedy = (
        "To resume it, undo that. To start a new run, pass another --workdir; "
        f"with --config.init_from={run.folder} it starts from this one's weights."
    )
    return UserError("\n".join([f"The run in {run.folder} has other {what}:", *lines, remedy]))
