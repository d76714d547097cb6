"""`octavo.train`. It prints nothing and installs no signal handlers, so it is at home in a notebook."""

import contextlib
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from lm_core.backend import hosts
from lm_core.config import Config
from lm_core.errors import require
from lm_core.runs.folder import read_run, require_run_or_empty
from lm_core.runs.lock import lock
from lm_core.storage.files import as_folder, explaining_write_errors
from lm_core.storage.paths import PathLike
from lm_core.training.chunks import Chunks
from lm_core.training.learning import log_epochs
from lm_core.training.observer import Observer
from lm_core.training.plan import Plan, make_plan
from lm_core.training.reports import Reports
from lm_core.training.step import train_step
from lm_core.training.writer import RunWriter
from octavo.checking import check_before_training, sampling_problem
from octavo.config_files import load_config
from octavo.fingerprints import code_of, code_of_run, is_stock
from octavo.identity import require_same_optimizer
from octavo.loading import load_parent, require_same_model
from octavo.model import Model
from octavo.sizing import require_fit

log = logging.getLogger(__name__)


def train(config: Config | PathLike, workdir: PathLike | None = None, *, observer: Observer | None = None) -> Model:
    """Trains `config` in `workdir`, or resumes the run that is there.

    `config` may also be a file or a bundled name, and `workdir` is then `runs/<name>` by default.
    Raises `RunIsLive` if another trainer has the folder, and `Diverged` at a loss that is not finite.
    """
    if not isinstance(config, Config):
        workdir, config = workdir or default_workdir(config), load_config(config)
    require(workdir, "Pass a workdir: the folder for this run.")
    folder, observer = as_folder(workdir or ""), observer or Observer()

    with contextlib.ExitStack() as opened:
        with explaining_write_errors(folder), hosts.together():
            require_run_or_empty(folder)
            check_lock = opened.enter_context(lock(folder)) if hosts.is_first() else lambda: None
        plan = checked_plan(config, folder)
        config, reports = plan.config, Reports(plan, is_stock(code_of(plan.config.model)))
        observer.on_start(config, plan.first_step)
        if plan.progress.reported_step == config.steps:
            return Model(**vars(reports.saved_model(config.steps)), run=read_run(folder))

        log_epochs(config, plan.corpus)
        opened.enter_context(jax.set_mesh(plan.mesh))
        opened.enter_context(explaining_write_errors(folder))
        writer = opened.enter_context(RunWriter(plan, code_of_run(config), observer, check_lock))

        # Everything compiles now, side by side, so that no long compilation stands between a stop and its save.
        threads = opened.enter_context(ThreadPoolExecutor(2))
        compiling = threads.submit(Chunks, train_step, config, plan.corpus, plan.layout, plan.mesh)
        progress, state = reports.rescore_best(plan.progress), plan.first_state()
        reports.warm_up(state, threads)
        chunks = compiling.result()
        step, sums = plan.first_step, chunks.resumed_sums(progress, plan.first_step)

        def save() -> None:
            writer.save(state, sums, progress, reports.probe(state.variables))

        writer.start()
        try:
            while progress.reported_step < config.steps:
                if progress.reported_step == step:  # Else the run was stopped between this step and its report.
                    with writer.profile(step + 1):
                        state, sums = chunks.launch(state, sums)
                        step = chunks.wait(state, sums)

                is_due = functools.partial(config.is_due, step)
                metrics: dict[str, Any] = {}
                if is_due(config.eval_every):
                    metrics = reports.validation(step, state.variables, writer.should_stop)
                    if not metrics:
                        break
                    progress = progress.validated(step, metrics["validation/loss"])
                    if config.sample_every and (is_due(None) or step % config.sample_every < config.eval_every):
                        metrics["samples"] = reports.samples(state.variables)
                if step == config.steps:
                    reports.write_embeddings(state.variables)
                if is_due(config.log_every):
                    metrics = reports.training(step, sums, step - progress.logged_step, chunks.take_speed()) | metrics
                    progress, sums = replace(progress, logged_step=step), chunks.zero_sums
                writer.log(step, metrics)
                progress = replace(progress, reported_step=step)
                observer.on_progress(step, metrics)

                if writer.should_stop() or step == config.steps:
                    break
                if writer.is_save_due(step, progress):
                    save()
        except KeyboardInterrupt:
            # A notebook's interrupt. Other hosts would not know of it, and a chunk may have consumed the state.
            if jax.process_count() == 1 and not any(array.is_deleted() for array in jax.tree.leaves(state)):
                save()
                writer.wait()
            raise
        save()
        writer.wait()
        if progress.reported_step < config.steps:
            observer.on_stop(step)
        else:
            reports.say_if_best_is_earlier(progress, metrics["validation/loss"])
        return Model(**vars(reports.model(state.variables)), run=read_run(folder))


def checked_plan(config: Config, workdir: PathLike, *, is_new: bool = True) -> Plan:
    """Refuses whatever `train` would refuse, a live folder aside, and writes nothing there.

    Without `is_new`, the config has trained before in another folder, and so its learning rate is not judged.
    """
    hosts.require_equal(code_of_run(config).fingerprint, "The hosts have different code. Give all the same files.")
    plan = make_plan(config, as_folder(workdir), load_parent, require_fit, is_new)
    if source := plan.state_source:
        # The classes that will train are the ones to check, whatever else has the same names.
        run, step = replace(source[0], config=plan.config) if plan.resumed_at else source[0], source[1]
        require_same_model(run, step, kernel=getattr(plan.config.model, "kernel", "auto"))
        if step < config.steps:
            require_same_optimizer(run, step, plan.config)
    with hosts.together():
        check_before_training(plan.config)
    if config.sample_every and (problem := sampling_problem(plan.config.model)):
        log.warning("This run draws no samples, because %s.", problem)
        return replace(plan, config=replace(plan.config, sample_every=None))
    return plan


def default_workdir(config: PathLike) -> str:
    return f"runs/{Path(config).stem}"
