"""Writing a run while it trains. The hosts agree here on all that depends on a clock, a signal or a disk."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jaxtyping import Array, Bool, PyTree

from lm_core.backend import cpu, hosts
from lm_core.errors import Diverged, UserError, require
from lm_core.mesh import AXES
from lm_core.optimizer import TrainState
from lm_core.runs.checkpoints import Checkpoints, Progress
from lm_core.runs.code import Code
from lm_core.runs.folder import is_run, write_run
from lm_core.runs.summaries import Summaries
from lm_core.training.chunks import Sums, require_finite_sums
from lm_core.training.observer import Observer
from lm_core.training.plan import SHARED_FOLDER, Plan

log = logging.getLogger(__name__)

PROPAGATION_SECONDS = 60
"""How long a network file system may take to show one host what another wrote."""


class RunWriter(contextlib.ExitStack):
    def __init__(self, plan: Plan, code: Code, observer: Observer, check_lock: Callable[[], None]) -> None:
        super().__init__()
        self._config, self._code, self._observer = plan.config, code, observer
        if plan.mesh != plan.model_mesh:
            log.info("The CPU works as two devices, along `%s`.", max(AXES, key=plan.mesh.shape.__getitem__))
        self._saved_at, self._is_overdue = time.monotonic(), False
        self._failure: Exception | None = None
        self._summaries: Summaries | None = None  # On the first host only.
        with contextlib.ExitStack() as opened:
            with hosts.together():
                self._checkpoints = Checkpoints(plan.folder, plan.resumed_at)  # It clears away what a full disk left.
                if hosts.is_first():
                    self._summaries = opened.enter_context(contextlib.closing(_open_record(plan, code, check_lock)))
                opened.callback(self._checkpoints.close)
            with hosts.together():
                _require_shared(plan.folder)
            self.push(opened.pop_all())

    def start(self) -> None:
        self._checkpoints.prepare()
        self._saved_at = time.monotonic()
        cpu.return_free_memory()

    def profile(self, step: int) -> contextlib.AbstractContextManager[None]:
        summaries = self._summaries if step == self._config.profile_step else None
        return summaries.profile() if summaries else contextlib.nullcontext()

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        try:
            if metrics and self._summaries:
                self._summaries.write(step, metrics)
        except Exception as error:  # Raised by `should_stop`, where the other hosts hear of it.
            self._failure = error

    def should_stop(self) -> bool:
        """Whether any host's observer says so. Raises on all hosts if one could not write."""
        failure = self._failure or self._checkpoints.failure()
        is_overdue = time.monotonic() - self._saved_at > self._config.checkpoint_seconds
        mine = is_overdue, bool(self._observer.should_stop()), failure is not None
        overdue, stopping, failed = zip(*hosts.gather(mine), strict=True)
        if any(failed):
            raise failure or UserError(f"Host {failed.index(True)} could not write the run. Its log says why.")
        self._is_overdue = any(overdue)
        return any(stopping)

    def is_save_due(self, step: int, progress: Progress) -> bool:
        is_planned = any(self._config.is_due(step, n) for n in (self._config.checkpoint_every, self._config.keep_every))
        return is_planned or self._is_overdue or progress.best_step == step

    def save(self, state: TrainState, sums: Sums, progress: Progress, outputs: list[float]) -> None:
        """`outputs` are the model's on the probe."""
        require_finite_sums(state, sums)
        if not all_finite(state):
            raise Diverged(int(state.step))
        self._checkpoints.save(
            state,
            dataclasses.replace(progress, sums={name: total.tolist() for name, total in sums.items()}),
            {"code": self._code.to_json(), "outputs": outputs},
            is_kept=self._config.is_due(int(state.step), self._config.keep_every),
            # No checkpoint may count before the curves that lead up to it are safe.
            before_receipt=self._summaries.make_durable if self._summaries else lambda: None,
        )
        if cpu.must_wait_for_save(state):
            self.wait()
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        with hosts.together():
            self._checkpoints.wait()


@jax.jit
def all_finite(tree: PyTree[Array]) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(tree)]).all()


def _open_record(plan: Plan, code: Code, check_lock: Callable[[], None]) -> Summaries:
    parent_step = plan.parent.step if plan.parent else None
    write_run(plan.folder, plan.config, code, plan.corpus, resumed_at=plan.resumed_at, parent_step=parent_step)
    kept_until = plan.progress.reported_step if plan.resumed_at else 0
    return Summaries(plan.folder, plan.config.to_json(), kept_until, check_lock)


def _require_shared(folder: epath.Path) -> None:
    deadline = time.monotonic() + PROPAGATION_SECONDS
    while not is_run(folder):
        require(time.monotonic() < deadline, SHARED_FOLDER)
        time.sleep(1)
