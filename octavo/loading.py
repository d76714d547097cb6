"""`octavo.load`"""

import contextlib
import dataclasses
import functools
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
from etils import epath

import mlp_lm  # noqa: F401  A stored config is looked up among the classes that are defined.
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import require
from lm_core.model import ModelConfig, Variables
from lm_core.placement import abstract_variables, in_compute_dtype, inference_mesh
from lm_core.runs.checkpoints import Superseded, find_step, restore_variables
from lm_core.runs.folder import Run, read_run
from lm_core.storage.files import as_folder
from lm_core.storage.paths import PathLike
from moe_lm.huggingface.folder import download, is_hub_id, is_pretrained, open_pretrained
from moe_lm.huggingface.known_answers import difference_from_transformers
from moe_lm.huggingface.weights import check_shapes, read_variables
from moe_lm.offloading import loading as offloading
from octavo.config_files import load_config, override
from octavo.fingerprints import code_of, is_stock
from octavo.identity import OtherModel, require_same_outputs, require_same_variables
from octavo.model import Model

log = logging.getLogger(__name__)


LONGEST_DEFAULT_WINDOW = 2048


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    step: int | str = "latest"
    """latest, best or a step's number."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The precision to compute in, in place of the model's own."""
    kernel: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """Whose grouped matmul and attention to use; "cpu" runs anywhere."""
    config: str | Path | None = None
    """For a run with parts of your own: the file that defines them."""
    allow_changed_code: bool = False
    """Use the weights even if the code now computes another model from them."""
    seq_len: int | None = None
    """Tokens per scoring window. By default a run's own, and an imported model's context up to 2,048."""
    expert_cache: int | None = None
    """Keep only this many experts per layer in memory, and the rest on disk."""

    def __post_init__(self) -> None:
        require(self.seq_len is None or self.seq_len > 0, f"seq_len must be positive, not {self.seq_len}.")


def load(model: PathLike, **load_options: Any) -> Model:
    """Opens a run, a Hugging Face folder or a hub id, on the devices at hand.

    Takes the fields of `LoadOptions`: `step`, `dtype`, `kernel`, `config`, `allow_changed_code`, `seq_len` and
    `expert_cache`.
    """
    options = LoadOptions(**load_options)
    if options.config:
        load_config(options.config)
    folder = find_folder(model)
    if is_pretrained(folder):
        require(
            options.step == "latest",
            f"{model} is a Hugging Face model, which has no steps. Leave out step={options.step}.",
        )
        return _load_pretrained(folder, options)
    run = read_run(folder)
    for _ in range(2):
        with contextlib.suppress(Superseded):  # A live run saved twice meanwhile.
            return _load_run(run, options)
    return _load_run(run, options)


def as_model(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else load(model)


def open_with_title(model: Model | PathLike, title: str | None = None) -> tuple[Model, str]:
    """The model and its name. Reports get shared, so the name leaves out the rest of the path."""
    if isinstance(model, Model):
        return model, title or (model.run.folder.name if model.run else "the model")
    return load(model), title or model_name(model)


def model_name(model: PathLike) -> str:
    return os.path.basename(os.path.abspath(model))


def find_folder(model: PathLike) -> epath.Path:
    """The folder of a run or of a Hugging Face model. A hub id is downloaded."""
    return download(model) if isinstance(model, str) and is_hub_id(model) else as_folder(model)


def load_parent(name: str, step: int | str) -> Model:
    """In float32. A new run may start from weights that other code trained, so that is only a warning."""
    if not is_pretrained(folder := find_folder(name)):
        try:
            require_same_model(read_run(folder), find_step(folder, step))
        except OtherModel as error:
            log.warning("%s", error.cause)
    return load(name, step=step, dtype="float32", kernel="cpu", allow_changed_code=True)  # No kernel runs.


def require_same_model(run: Run, step: int, kernel: Any = "auto") -> None:
    require_same_variables(run, step)
    require_same_outputs(
        run, step, functools.lru_cache(1)(functools.partial(_restore, run, LoadOptions(kernel=kernel)))
    )


def _load_run(run: Run, options: LoadOptions) -> Model:
    step = find_step(run.folder, options.step)
    require_same_variables(run, step)
    unchanged = dataclasses.replace(options, dtype=None, seq_len=None)
    as_trained = functools.lru_cache(1)(functools.partial(_restore, run, unchanged))
    if not options.allow_changed_code:
        require_same_outputs(run, step, as_trained)
    # An expert cache starts afresh, or the check would count in its hit rate.
    if options.dtype in (None, run.config.model.dtype) and not options.seq_len and not options.expert_cache:
        return as_trained(step)
    as_trained.cache_clear()
    return _restore(run, options, step)


def _restore(run: Run, options: LoadOptions, step: int) -> Model:
    settings = dataclasses.replace(run.config.model, dtype=options.dtype or run.config.model.dtype)
    # The run may have been trained on another platform.
    settings = override(settings, {"kernel": options.kernel} if hasattr(settings, "kernel") else {})
    seq_len, expert_cache = options.seq_len or run.config.data.seq_len, options.expert_cache
    mesh = _mesh(settings, seq_len, expert_cache)
    like = in_compute_dtype(settings, abstract_variables(settings, mesh))
    read = functools.partial(restore_variables, run.folder, step)
    variables, offloaded = (
        offloading.offload(settings, mesh, expert_cache, like, read) if expert_cache else (read(like), None)
    )
    return Model(settings, variables, run.tokenizer, mesh, seq_len, run, offloaded=offloaded)


def _load_pretrained(folder: epath.Path, options: LoadOptions) -> Model:
    dtype, expert_cache = options.dtype, options.expert_cache
    stored, tokenizer = open_pretrained(folder, dtype), Tokenizer.load(folder)
    settings = override(stored.config, {"kernel": options.kernel})
    if not is_stock(code_of(settings)):
        problem = difference_from_transformers(settings, 0 if options.allow_changed_code else settings.num_layers)
        require(
            not problem,
            f"Octavo's source was edited, and no longer computes this model as transformers does: {problem}. "
            "Undo the edit, or pass --allow_changed_code if only the formulas changed.",
        )
    require(
        tokenizer.vocab_size <= (settings.vocab_size or 0),
        f"The tokenizer in {folder} has {tokenizer.vocab_size} tokens, but the model only {settings.vocab_size}.",
    )
    seq_len = options.seq_len or min(stored.context_length, LONGEST_DEFAULT_WINDOW)
    mesh = _mesh(settings, seq_len, expert_cache)
    like = abstract_variables(settings, mesh)
    check_shapes(settings, stored.tensors, like)

    def read(like: Variables) -> Variables:
        return read_variables(stored.tensors, like, settings.compute_dtype if dtype else None)

    mappable = stored.tensors if os.path.isdir(folder) else None
    variables, offloaded = (
        offloading.offload(settings, mesh, expert_cache, like, read, mappable) if expert_cache else (read(like), None)
    )
    model = Model(settings, variables, tokenizer, mesh, seq_len, None, offloaded=offloaded)
    return dataclasses.replace(model, stop_ids=stored.stop_ids, context_length=stored.context_length)


def _mesh(settings: ModelConfig, seq_len: int, expert_cache: int | None) -> jax.sharding.Mesh:
    settings.check_kernels(seq_len)
    return inference_mesh(settings) if expert_cache is None else offloading.one_device(settings, expert_cache)
