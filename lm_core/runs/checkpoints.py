"""Checkpoints. This is the only module that uses Orbax, which is slow to import and so is imported on first use.

A checkpoint counts once its receipt is written, after the arrays, and stops counting once the receipt is deleted,
before them. So a crash at any moment, on a disk or in a bucket, leaves nothing half made that could be taken for whole.
"""

import contextlib
import dataclasses
import importlib
import json
import logging
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
from etils import epath
from jaxtyping import PyTree

from lm_core.backend import hosts
from lm_core.errors import UserError, require
from lm_core.model import Variables
from lm_core.optimizer import TrainState
from lm_core.runs.checksums import find_damage, record_files
from lm_core.runs.code import Code
from lm_core.storage.files import entries, write_whole
from lm_core.storage.paths import is_bucket

log = logging.getLogger(__name__)

RECEIPT = "receipt.json"
SAVED = ".saved"
"""Holds the newest step that was saved, so that a run that has lost a checkpoint is not taken for an earlier one."""
KEEP_NEWEST = 2
"""The second stands in if the first is damaged, and stays in place while `eval` reads it beside a live run."""


class Superseded(UserError):
    """A live run deleted a checkpoint while it was being read."""


@dataclass(frozen=True)
class Progress:
    """What the loop needs, besides the `TrainState`, to go on as if it had never stopped."""

    reported_step: int = 0
    """All that is due up to here has been validated and logged. A stop can come between a step and its report."""
    logged_step: int = 0
    sums: dict[str, Any] = field(default_factory=dict)
    """Metrics added up since `logged_step`."""
    best_step: int | None = None
    best_loss: float | None = None
    eval_tokens: int | None = None
    """The size of the subset that `best_loss` was measured on."""

    def validated(self, step: int, loss: float) -> "Progress":
        is_best = self.best_loss is None or loss < self.best_loss
        return dataclasses.replace(self, best_step=step, best_loss=loss) if is_best else self


class Checkpoints:
    """Saves beside training. Every host writes its own parts, and the first does the rest."""

    def __init__(self, run: epath.Path, resumed_at: int) -> None:
        """Deletes what a crash left unfinished, and what lies past `resumed_at` and so could not be resumed from."""
        self._run, self._newest = run, resumed_at
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] = self._writer.submit(lambda: None)
        self._checkpointer: Any = None
        self._is_kept: dict[int, bool] = {}
        if hosts.is_first():
            steps = [step for step in saved_steps(run) if step <= resumed_at]
            self._is_kept = {step: is_kept_for_good(run, step) for step in steps}
            self._delete_all_but(set(steps))

    def prepare(self) -> None:
        """Imports Orbax while the first steps run."""
        if hosts.is_first() and not is_bucket(self._run):
            (self._run / "checkpoints").mkdir(exist_ok=True)  # So that it is missing only if it was deleted.
        self._saving = self._writer.submit(self._open)

    def save(
        self,
        state: TrainState,
        progress: Progress,
        identity: dict[str, Any],
        *,
        is_kept: bool,
        before_receipt: Callable[[], None],
    ) -> None:
        """Returns once the arrays are off the devices. Saving the newest step again only updates its receipt."""
        with hosts.together():
            self.wait()
        step = int(state.step)
        is_new = step != self._newest
        if is_new:
            self._open()
            import orbax.checkpoint as ocp

            items = {name: ocp.args.PyTreeSave(item) for name, item in _items(state).items()}
            self._checkpointer.save(_path(self._run, step), args=ocp.args.Composite(**items), force=True)
        self._newest = step
        self._saving = self._writer.submit(self._finish, step, is_new, progress, identity, is_kept, before_receipt)

    def failure(self) -> BaseException | None:
        return self._saving.exception() if self._saving.done() else None

    def wait(self) -> None:
        self._saving.result()

    def close(self) -> None:
        self._writer.shutdown()
        if self._checkpointer:
            self._checkpointer.close()

    def _open(self) -> None:
        import orbax.checkpoint as ocp

        if not self._checkpointer:
            # If folders are made in the background and the disk is full, Orbax waits minutes for them.
            options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
            # Weights hardly compress, and Orbax would hold all that it has compressed in memory until the end.
            registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
            for name in ("variables", "optimizer"):
                registry.add(name, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_compression=False))
            handler = ocp.CompositeCheckpointHandler(
                handler_registry=registry, composite_options=ocp.CompositeOptions(async_options=options)
            )
            self._checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)

    def _finish(
        self,
        step: int,
        is_new: bool,
        progress: Progress,
        identity: dict[str, Any],
        is_kept: bool,
        before_receipt: Callable[[], None],
    ) -> None:
        if self._checkpointer:
            self._checkpointer.wait_until_finished()
        folder = _path(self._run, step)
        receipt: dict[str, Any] = record_files(folder) if is_new else {}
        if not hosts.is_first():
            return
        before_receipt()
        self._is_kept[step] = is_kept or self._is_kept.get(step, False)
        receipt = receipt or _read_receipt(self._run, step)
        receipt |= {"step": step, "is_kept": self._is_kept[step], "progress": dataclasses.asdict(progress)}
        write_whole(folder / RECEIPT, json.dumps(receipt | identity))
        write_whole(self._run / SAVED, str(step))

        wanted = {*sorted(self._is_kept)[-KEEP_NEWEST:], progress.best_step}
        self._is_kept = {step: is_kept for step, is_kept in self._is_kept.items() if is_kept or step in wanted}
        self._delete_all_but(set(self._is_kept))

    def _delete_all_but(self, steps: set[int]) -> None:
        for path in entries(self._run / "checkpoints"):
            if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name) and path.name not in map(str, steps):
                (path / RECEIPT).unlink(missing_ok=True)
                path.rmtree(missing_ok=True)


def saved_steps(run: epath.Path) -> list[int]:
    folders = [path for path in entries(run / "checkpoints") if path.name.isdecimal()]
    return sorted(int(path.name) for path in folders if (path / RECEIPT).exists())


def lost_step(run: epath.Path) -> int | None:
    """The newest step that was saved, if it is no longer there."""
    newest = (run / SAVED).read_text() if (run / SAVED).exists() else ""
    return int(newest) if newest.isdecimal() and int(newest) > max(saved_steps(run), default=0) else None


def is_kept_for_good(run: epath.Path, step: int, if_unreadable: bool = True) -> bool:
    receipt = _whole_receipt(run, step)
    return receipt["is_kept"] if receipt else if_unreadable


def find_step(run: epath.Path, which: int | str, *, whole_state: bool = False) -> int:
    """The saved step that "latest", "best" or a number names. "latest" passes over damaged ones.

    Every host must call this, since each checks a share of the files.
    """
    lost, steps = lost_step(run), saved_steps(run)
    if lost and which in ("latest", "best"):
        message = f"The checkpoint of step {lost} in {run} was saved, but its {RECEIPT} is gone."
        require(steps and which == "latest", f"{message} Copy it again, or use another step or --workdir.")
        log.warning("%s Using the one before.", message)
    require(steps, f"{run} has no checkpoint yet.")
    if which == "best":
        newest = next(filter(None, (_whole_receipt(run, step) for step in reversed(steps))), None)
        best = newest and Progress(**newest["progress"]).best_step
        require(best, f"{run} has not been validated yet, so it has no best step. Use latest.")
        which = str(best)
    if which != "latest":
        require(str(which) in map(str, steps), f"{run} has no step {which}. Use latest, best or one of {steps}.")
        steps = [int(which)]
    while damage := _damage(run, steps[-1], whole_state):
        message = f"The checkpoint of step {steps.pop()} in {run} is damaged: {damage}."
        require(steps, f"{message} Copy it again, or use another step or --workdir.")
        log.warning("%s Using the one before.", message)
    return steps[-1]


def read_progress(run: epath.Path, step: int) -> Progress:
    return Progress(**_read_receipt(run, step)["progress"])


def read_identity(run: epath.Path, step: int) -> tuple[Code | None, list[float]]:
    """The code that saved a checkpoint, and the model's outputs on the probe. Format 1 has neither."""
    with _reading(_path(run, step)):
        receipt = _read_receipt(run, step)
    return (Code.from_json(receipt["code"]), receipt["outputs"]) if "code" in receipt else (None, [])


def stored_shapes(run: epath.Path, step: int, item: str) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Of the arrays in "variables" or "optimizer", by path."""
    import orbax.checkpoint as ocp

    with _reading(_path(run, step)), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        arrays = jax.tree.leaves_with_path(reader.metadata(_path(run, step) / item).tree)
    return {tuple(jax.tree_util.keystr((key,), simple=True) for key in path): array.shape for path, array in arrays}


def restore_variables(run: epath.Path, step: int, like: Variables) -> Variables:
    """Reads straight into the shardings and dtypes of `like`, which may be a part of the whole, and writes nothing."""
    return _restore(_path(run, step) / "variables", like)


def restore_state(run: epath.Path, step: int, like: TrainState) -> TrainState:
    variables, optimizer = (_restore(_path(run, step) / name, item) for name, item in _items(like).items())
    return TrainState(optimizer["step"], variables, optimizer["state"])


def _items(state: TrainState) -> dict[str, PyTree]:
    return {"variables": state.variables, "optimizer": {"step": state.step, "state": state.optimizer}}


def _restore(path: epath.Path, like: PyTree) -> PyTree:
    import orbax.checkpoint as ocp

    placement = ocp.checkpoint_utils.construct_restore_args(like)
    # A handler, unlike a checkpointer, does not ask for Orbax's own mark of a finished save.
    with _reading(path.parent), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        return reader.restore(path, args=ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True))


@contextlib.contextmanager
def _reading(checkpoint: epath.Path) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise
    except Exception as error:  # Without checksums, in format 1, damage shows only here. Orbax raises any type.
        cause = str(error.__cause__ or error).partition("\n")[0][:300]
        raise UserError(f"Cannot read {checkpoint}: {cause}. Copy it again, or use another step.") from error
    finally:
        if not (checkpoint / RECEIPT).exists():
            raise Superseded(f"The live run replaced {checkpoint} while it was being read. Try again.")


def _path(run: epath.Path, step: int) -> epath.Path:
    return run / "checkpoints" / str(step)


def _read_receipt(run: epath.Path, step: int) -> dict[str, Any]:
    return json.loads((_path(run, step) / RECEIPT).read_bytes())


def _whole_receipt(run: epath.Path, step: int) -> dict[str, Any] | None:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        receipt = _read_receipt(run, step)
        Progress(**receipt["progress"])
        return receipt if {"files", "is_kept"} <= receipt.keys() else None
    return None


def _damage(run: epath.Path, step: int, whole_state: bool) -> str | None:
    """What an interrupted copy or a failing disk has done to a checkpoint since it was saved."""
    folder = _path(run, step)
    with hosts.together(), _reading(folder), ThreadPoolExecutor(1) as thread:
        receipt, prefix = _whole_receipt(run, step), "" if whole_state else "variables/"
        checking = thread.submit(find_damage, folder, receipt, prefix) if receipt else None
        importlib.import_module("orbax.checkpoint")  # The caller needs it next, and it hides the check's time.
        damage = checking.result() if checking else f"{RECEIPT} is cut short or garbled"
        if receipt and receipt.get("step", step) != step:
            damage = f"it is a copy of step {receipt['step']}"
    return next(filter(None, hosts.gather(damage)), None)
