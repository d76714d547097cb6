"""Checkpoints. This is the only module that uses Orbax."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from lm_core.errors import require
from lm_core.model import Variables
from lm_core.training.step import TrainState

KEEP_NEWEST = 2
"""The second keeps a checkpoint in place while `eval` reads it beside a live run."""


@dataclass
class Progress:
    """What the loop needs, besides the `TrainState`, to go on as if it had never stopped."""

    best_step: int | None = None
    best_loss: float | None = None
    sums: dict[str, Any] = field(default_factory=dict)
    """Metrics added up since the last log."""
    summed_steps: int = 0


class _KeepOne(ocp.checkpoint_managers.PreservationPolicy):
    step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step == self.step for checkpoint in checkpoints]


class Checkpoints:
    """Saves beside training. A checkpoint gets its final name only once it is whole."""

    def __init__(self, run: epath.Path, keep_every: int | None) -> None:
        policies = ocp.checkpoint_managers
        self._best = _KeepOne()
        kept = [policies.LatestN(KEEP_NEWEST), self._best]
        if keep_every:
            kept.append(policies.EveryNSteps(keep_every))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(kept), cleanup_tmp_directories=True
        )
        self._run = run
        self._manager = ocp.CheckpointManager(run / "checkpoints", options=options)

    def save(self, state: TrainState, progress: Progress) -> None:
        self._best.step = progress.best_step
        items = ocp.args.Composite(
            variables=ocp.args.StandardSave(state.variables),
            optimizer=ocp.args.StandardSave({"step": state.step, "state": state.optimizer}),
            progress=ocp.args.JsonSave(dataclasses.asdict(progress)),
        )
        self._manager.save(int(state.step), args=items, force=True)

    def restore_newest(self, like: TrainState) -> tuple[TrainState, Progress] | None:
        step = self._manager.latest_step()
        if step is None:
            return None
        optimizer = _restore(self._run, step, "optimizer", {"step": like.step, "state": like.optimizer})
        state = TrainState(optimizer["step"], restore_variables(self._run, step, like.variables), optimizer["state"])
        return state, _read_progress(self._run, step)

    def close(self) -> None:
        self._manager.close()


def saved_steps(run: epath.Path) -> list[int]:
    folder = run / "checkpoints"
    return sorted(ocp.utils.checkpoint_steps(folder)) if folder.exists() else []


def find_step(run: epath.Path, which: int | str) -> int:
    """The saved step that "latest", "best" or a number names."""
    steps = saved_steps(run)
    require(steps, f"{run} has no checkpoint yet.")
    if which == "latest":
        return steps[-1]
    if which == "best":
        best = _read_progress(run, steps[-1]).best_step
        require(best, f"{run} has not been validated yet, so it has no best step. Use latest.")
        which = str(best)
    require(str(which) in map(str, steps), f"{run} has no step {which}. Use latest, best or one of {steps}.")
    return int(which)


def restore_variables(run: epath.Path, step: int, like: Variables) -> Variables:
    """Reads straight into the shardings and dtypes of `like`, and writes nothing."""
    return _restore(run, step, "variables", like)


def _restore(run: epath.Path, step: int, item: str, like: PyTree) -> PyTree:
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(run / "checkpoints" / str(step) / item, like)


def _read_progress(run: epath.Path, step: int) -> Progress:
    return Progress(**ocp.JsonCheckpointHandler().restore(run / "checkpoints" / str(step) / "progress"))
