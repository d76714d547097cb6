"""A run is never scored, sampled or resumed as another model than it was trained as."""

import itertools
import logging
from collections.abc import Callable

import jax
from flax.traverse_util import flatten_dict

from lm_core.config import Config
from lm_core.data.prepare import find_cached
from lm_core.errors import UserError, require
from lm_core.inference.probe import difference, probe
from lm_core.inference.scoring import Score, score_batches
from lm_core.inference.trained import Trained
from lm_core.runs.checkpoints import read_identity, read_progress, saved_steps, stored_shapes
from lm_core.runs.code import Code
from lm_core.runs.corpus import run_corpus
from lm_core.runs.folder import Run, made_by, read_record
from lm_core.training.state import fresh_variables, new_state
from octavo.fingerprints import code_of, code_of_run, is_stock

log = logging.getLogger(__name__)

LAST_OF_FORMAT_1 = "3256f15bf0384150db073c62e1fa47d46fceefb5"


class OtherModel(UserError):
    """Today's code computes something else from a run's weights than the code that trained them."""

    def __init__(self, run: Run, step: int, evidence: str, remedy: str = "") -> None:
        then, now = read_identity(run.folder, step)[0], code_of_run(run.config)
        changed = then.differences(now) if then else []
        self.cause = (
            f"The run in {run.folder} was trained as another model than this code computes: {evidence}.\n"
            f"It was made by {f'code {then}' if then else made_by(read_record(run.folder))}, and this is code {now}."
            + f" Changed since: {', '.join(changed)}."
            * bool(changed)
        )
        super().__init__(f"{self.cause}\nRestore that code, or train again in another --workdir.{remedy}")


def require_same_variables(run: Run, step: int) -> None:
    """Orbax would leave out what the model no longer asks for."""
    if _is_unchanged(run, read_identity(run.folder, step)[0]):
        return
    ours = {path: array.shape for path, array in flatten_dict(run.config.model.declared.shapes).items()}
    theirs = stored_shapes(run.folder, step, "variables")
    for path in sorted(ours.keys() | theirs.keys()):
        if (here := ours.get(path, "absent")) != (there := theirs.get(path, "absent")):
            raise OtherModel(run, step, f"{'/'.join(path[1:])} is {there} in its checkpoint and {here} here")


def require_same_outputs(run: Run, step: int, as_trained: Callable[[int], Trained]) -> None:
    """`as_trained` loads a step in the run's own dtype and window. It is called only if the code may differ."""
    code, outputs = read_identity(run.folder, step)
    if code is None:
        error, what = _may_be_edited(run) and _validation_error(run, step, as_trained), "its validation loss is"
    else:
        error = not _is_unchanged(run, code) and difference(outputs, probe(as_trained(step)))
        what = "its losses on a fixed input are"
    if error:
        remedy = (
            f" To go on from its weights under this code, pass --config.init_from={run.folder}; "
            "to score or sample them under it, pass --allow_changed_code."
        )
        if as_trained(step).offloaded:
            remedy += (
                " The expert cache computes `MixtureOfExperts.mix` itself: if you edited that, leave the cache out."
            )
        raise OtherModel(run, step, f"{what} off by {error:.2g} nats", remedy)


def _may_be_edited(run: Run) -> bool:
    """For a run of format 1. Another commit alone is no reason to prepare its corpus again."""
    record = read_record(run.folder)
    is_other_commit = record["git_commit"] not in (None, LAST_OF_FORMAT_1) and find_cached(run.corpus_fingerprint)
    return bool(record["git_dirty"] or is_other_commit or not is_stock(code_of(run.config.model)))


def _validation_error(run: Run, step: int, as_trained: Callable[[int], Trained]) -> float:
    """A checkpoint of format 1 has no stored outputs, but it has the best step's validation loss."""
    progress = read_progress(run.folder, step)
    try:
        require(progress.best_step in saved_steps(run.folder), "It has no validated step.")
        splits = [source.splits["validation"] for source in run_corpus(run).sources.values()]
    except UserError as error:
        log.warning("%s is of format 1, and cannot be compared with the code as it is now. %s", run.folder, error)
        return 0.0
    model, tokens = as_trained(progress.best_step or 0), max(1, (progress.eval_tokens or 0) // len(splits))
    batches = (score_batches(model, split, domain=domain, max_tokens=tokens) for domain, split in enumerate(splits))
    gap = abs(Score.total(itertools.chain(*batches)).loss - (progress.best_loss or 0))
    return 0.0 if gap < (1e-4 if run.config.model.dtype == "float32" else 5e-3) else gap


def require_same_optimizer(run: Run, step: int, config: Config) -> None:
    then, now = read_identity(run.folder, step)[0], code_of_run(run.config)
    if _is_unchanged(run, then):
        return
    ours = jax.tree.leaves(jax.eval_shape(lambda: new_state(config, fresh_variables(config, 0))).optimizer)
    theirs = stored_shapes(run.folder, step, "optimizer").values()
    if sorted([(), *(array.shape for array in ours)]) != sorted(theirs):  # The step is stored with it.
        remedy = f" To go on from its weights, pass --config.init_from={run.folder} too."
        raise OtherModel(run, step, "the optimizer's state has other shapes", remedy)
    if then and (changed := then.differences(now)):
        log.warning(
            "The model computes what it did, so the run goes on. `compare` will show that its code changed: %s.",
            ", ".join(changed),
        )


def _is_unchanged(run: Run, code: Code | None) -> bool:
    """Code that is not stock may read anything, such as a file, so an equal fingerprint proves nothing there."""
    return code is not None and is_stock(code) and code.digests == code_of_run(run.config).digests
