"""One sitting of a run: take the folder, make a plan, open the files and hand them to the loop."""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
from etils import epath

from lm_core.backend import hosts
from lm_core.backend.cpu import return_free_memory
from lm_core.config import Config
from lm_core.data.batches import Layout
from lm_core.errors import require
from lm_core.inference.trained import Trained
from lm_core.mesh import AXES
from lm_core.placement import abstract_variables
from lm_core.runs.checkpoints import Checkpoints, restore_variables
from lm_core.runs.folder import is_run, require_run_or_empty, write_run
from lm_core.runs.lock import lock
from lm_core.runs.summaries import Summaries
from lm_core.storage.files import explaining_write_errors
from lm_core.training.chunks import Chunks
from lm_core.training.loop import Loop, Observer
from lm_core.training.parent import Load
from lm_core.training.plan import SHARED_FOLDER, Plan, make_plan
from lm_core.training.reports import Reports

log = logging.getLogger(__name__)

PROPAGATION_SECONDS = 60
"""How long a network file system may take to show one host what another wrote."""


def train(config: Config, folder: epath.Path, observer: Observer, load: Load) -> Trained:
    """Starts the run in `folder`, or resumes it."""
    with contextlib.ExitStack() as opened:
        with explaining_write_errors(folder), hosts.together():
            require_run_or_empty(folder)
            check_lock = opened.enter_context(lock(folder)) if hosts.is_first() else lambda: None
        plan = make_plan(config, folder, load)
        config, reports = plan.config, Reports(plan)
        opened.enter_context(jax.set_mesh(plan.mesh))
        observer.on_start(config, plan.first_step)
        if plan.progress.reported_step == config.steps:
            like = abstract_variables(config.model, plan.model_mesh)
            return reports.model(restore_variables(folder, config.steps, like))

        if plan.mesh != plan.model_mesh:
            log.info("The CPU works as two devices, along `%s`.", max(AXES, key=plan.mesh.shape.__getitem__))
        opened.enter_context(explaining_write_errors(folder))
        with hosts.together():
            checkpoints = Checkpoints(folder, plan.resumed_at)  # First: it clears away what a full disk left.
            summaries = None
            if hosts.is_first():
                summaries = opened.enter_context(contextlib.closing(_open_record(plan, check_lock)))
            opened.callback(checkpoints.close)
        with hosts.together():
            _require_shared(folder)

        # Everything compiles now, side by side, so that no long compilation stands between a stop and its save.
        threads = opened.enter_context(ThreadPoolExecutor(2))
        chunks = threads.submit(_compile_steps, plan, reports.model({}).layout)
        progress, state = reports.rescore_best(plan.progress), plan.first_state()
        reports.rehearse(state, threads)
        loop = Loop(config, state, progress, chunks.result(), reports, checkpoints, summaries, observer)
        return_free_memory()
        loop.run()
        return reports.model(loop.state.variables)


def _open_record(plan: Plan, check_lock: Callable[[], None]) -> Summaries:
    parent_step = plan.parent.step if plan.parent else None
    write_run(plan.folder, plan.config, plan.corpus, resumed_at=plan.resumed_at, parent_step=parent_step)
    kept_until = plan.progress.reported_step if plan.resumed_at else 0
    return Summaries(plan.folder, plan.config.to_json(), kept_until, check_lock)


def _compile_steps(plan: Plan, layout: Layout) -> Chunks:
    with jax.set_mesh(plan.mesh):
        return Chunks(plan.config, plan.corpus, layout, plan.mesh)


def _require_shared(folder: epath.Path) -> None:
    deadline = time.monotonic() + PROPAGATION_SECONDS
    while not is_run(folder):
        require(time.monotonic() < deadline, SHARED_FOLDER)
        time.sleep(1)
