"""Everything that can refuse a run, decided before anything is written."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

import jax
from etils import epath
from jax.sharding import Mesh

from lm_core.backend import hosts
from lm_core.config import Config
from lm_core.data.batches import Layout
from lm_core.data.prepare import open_corpus
from lm_core.data.store import Corpus
from lm_core.errors import require
from lm_core.optimizer import TrainState
from lm_core.runs.checkpoints import (
    SAVED,
    Progress,
    find_step,
    is_kept_for_good,
    lost_step,
    read_progress,
    restore_state,
    saved_steps,
)
from lm_core.runs.folder import Run, read_metrics, read_record, read_run, require_run_or_empty
from lm_core.storage.paths import is_bucket
from lm_core.training.learning import require_learning
from lm_core.training.parent import Branch, Load, WarmStart, open_parent
from lm_core.training.resuming import continue_config, inherit_revision, reopen_corpus
from lm_core.training.state import abstract_state, initial_state, training_mesh

SHARED_FOLDER = "Every host must see the same run folder. Pass a --workdir on a shared file system or in gs://."


@dataclass(frozen=True)
class Plan:
    folder: epath.Path
    config: Config
    """Resolved: nothing in it is left to the data or the machine."""
    corpus: Corpus
    mesh: Mesh
    model_mesh: Mesh
    """For validating, sampling and the finished model. It is `mesh`, unless that is the halves of one CPU."""
    resumed_at: int
    """The checkpoint to go on from. 0 if there is none: such a run has nothing to lose, and starts afresh."""
    parent: WarmStart | Branch | None
    progress: Progress

    @property
    def first_step(self) -> int:
        return self.parent.first_step if self.parent else self.resumed_at

    @property
    def layout(self) -> Layout:
        tokenizer = self.corpus.tokenizer
        return Layout(self.config.data.seq_len, self.config.model.lookback, tokenizer.start_id, tokenizer.end_id)

    @property
    def state_source(self) -> tuple[Run, int] | None:
        """The run and step whose whole state this goes on from."""
        if isinstance(self.parent, Branch):
            return self.parent.run, self.parent.step
        return (read_run(self.folder), self.resumed_at) if self.resumed_at else None

    def first_state(self) -> TrainState:
        if self.resumed_at:
            return restore_state(self.folder, self.resumed_at, abstract_state(self.config, self.mesh))
        if self.parent:
            return self.parent.hand_over(self.config, self.mesh)
        return initial_state(self.config, self.mesh)


def make_plan(
    config: Config, folder: epath.Path, load: Load, require_fit: Callable[[Config], None], is_new: bool
) -> Plan:
    """What training `config` in `folder` would do, or a `UserError` on every host. The quick checks come first."""
    hosts.require_equal(
        hashlib.sha256(json.dumps([config.to_json(), str(folder)]).encode()).hexdigest(),
        "The hosts were given different settings or folders. For a separate run on each, set JAX_NUM_PROCESSES=1.",
    )
    with hosts.together():
        require_run_or_empty(folder)
        config = dataclasses.replace(config, data=config.data.absolute())
        saved = saved_steps(folder)
    hosts.require_equal([len(saved), saved[-1:]], SHARED_FOLDER)
    step = _resumable_step(folder, config) if saved else 0
    with hosts.together():
        if run := read_run(folder) if saved else None:
            config = continue_config(run, config, step)
        else:
            _require_nothing_to_lose(folder)
            if is_new:
                require_learning(config)
        if step < config.steps:
            require_fit(config)

    parent = None if run else open_parent(config, load)
    if parent:
        with hosts.together():
            config = inherit_revision(config)
    if isinstance(parent, Branch):
        config = parent.continued(config)
    with hosts.together():
        if run:
            corpus = dataclasses.replace(reopen_corpus(run, config), tokenizer=run.tokenizer)
        else:
            corpus = _open_new_corpus(config, parent)
            config = resolved(config, corpus, parent)
            require_fit(config)  # Now with the real vocabulary.
    hosts.require_equal(corpus.fingerprint, f"The hosts find different data at {config.data.path}. Give all the same.")
    hosts.require_equal(config.model.dtype, "The hosts have different hardware. Set model.dtype.")

    with hosts.together():
        model_mesh = config.mesh.build(config.model)
        mesh = training_mesh(config)
        rows = mesh.size * config.microbatches
        require(
            config.batch_size % rows == 0,
            f"batch_size={config.batch_size} must be a multiple of {rows}: devices times microbatches.",
        )
        config.model.check_kernels(config.data.seq_len)
        if parent:
            with jax.set_mesh(mesh):
                parent.check(config, mesh)
        start = parent.first_step if parent else 0
        progress = read_progress(folder, step) if step else Progress(reported_step=start, logged_step=start)
    return Plan(folder, config, corpus, mesh, model_mesh, step, parent, progress)


def resolved(config: Config, corpus: Corpus, parent: WarmStart | Branch | None) -> Config:
    """With nothing left to the data or the machine."""
    vocab_size = config.model.vocab_size or (parent.model.vocab_size if parent else None)
    model = dataclasses.replace(config.model, vocab_size=vocab_size)
    # Tuning on short windows must not take from a model the long ones that it has learned.
    window = max(config.data.seq_len, (parent.attention_window if parent else None) or 0)
    return dataclasses.replace(config, model=model.resolve(corpus.tokenizer.vocab_size, window))


def _open_new_corpus(config: Config, parent: WarmStart | Branch | None) -> Corpus:
    """With the tokenizer that the run will store. A prepared corpus has the parent's ids, but not its settings."""
    corpus = open_corpus(config.data, parent.tokenizer if parent else None)
    context_length = max(parent.context_length, config.data.seq_len) if parent else None
    tokenizer = dataclasses.replace((parent or corpus).tokenizer, context_length=context_length)
    return dataclasses.replace(corpus, tokenizer=tokenizer)


def _resumable_step(folder: epath.Path, config: Config) -> int:
    """A finished run needs only its weights, so its optimizer's files may have been deleted."""
    steps, stored = saved_steps(folder), read_run(folder).config
    resumable = find_step(folder, "latest", whole_state=steps[-1] != config.steps)
    if (lost := lost_step(folder)) and (folder / "checkpoints" / str(lost)).exists():
        steps.append(lost)
    for step in steps[steps.index(resumable) + 1 :]:
        require(
            not is_kept_for_good(folder, step, if_unreadable=stored.is_due(step, stored.keep_every)),
            f"Step {step} of {folder} is kept for good, but some of its files are damaged or gone, and going on from "
            f"step {resumable} would replace it. Copy it again, or delete {folder}/checkpoints/{step} to train it "
            f"again, or start from the newest whole weights in another --workdir with --config.init_from={folder}.",
        )
    return resumable


def _require_nothing_to_lose(folder: epath.Path) -> None:
    if not read_metrics(folder):
        return
    # Format 1 left no mark of its first save, and a bucket has no empty folders to tell by.
    can_tell = is_bucket(folder) and read_record(folder)["format_version"] > 1
    require(
        not (folder / SAVED).exists() and (can_tell or (folder / "checkpoints").exists()),
        f"The checkpoints of {folder} were deleted, and training there would erase its logs. Pass another --workdir.",
    )
