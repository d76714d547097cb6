"""`octavo.load`, and the model that it returns."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import require
from lm_core.mesh import MeshConfig, abstract_variables
from lm_core.runs.checkpoints import find_step, restore_variables
from lm_core.runs.folder import Run, as_folder, read_run
from lm_core.sampling import Generation, Sampling, generate
from lm_core.trained import Trained
from moe_lm.huggingface.folder import download, is_hub_id, is_pretrained, open_pretrained
from moe_lm.huggingface.weights import check_shapes, read_variables
from octavo.config_files import load_config

PathLike = str | os.PathLike[str]

LONGEST_DEFAULT_WINDOW = 2048


@dataclass(frozen=True, repr=False)
class Model(Trained):
    """A trained model, as `train` and `load` return it."""

    run: Run | None
    """None for a Hugging Face model."""

    def sample(self, prompt: str | Sequence[str] = "", num_samples: int = 1, **sampling: Any) -> Generation:
        """`num_samples` continuations of each prompt. Takes `max_tokens`, `temperature`, `top_k`, `top_p`, `seed`."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        return generate(self, [text for text in prompts for _ in range(num_samples)], Sampling(**sampling))

    def __repr__(self) -> str:
        return f"Model({self.run and str(self.run.folder)!r}, {self.config})"


def load(
    model: PathLike,
    *,
    step: int | str = "latest",
    dtype: str | None = None,
    config: PathLike | None = None,
    seq_len: int | None = None,
) -> Model:
    """Opens a run, a Hugging Face folder or a hub id, on the devices at hand.

    `step` is "latest", "best" or a number. A run with a router of your own needs `config`, the file that defines it.
    `seq_len` is the scoring window: by default a run's own, and an imported model's context up to 2,048.
    """
    require(seq_len is None or seq_len > 0, f"seq_len must be positive, not {seq_len}.")
    if config:
        load_config(config)
    folder = find_folder(model)
    if not is_pretrained(folder):
        return _load_run(folder, step, dtype, seq_len)
    require(step == "latest", f"{model} is a Hugging Face model, which has no steps. Leave out step={step}.")
    return _load_pretrained(folder, dtype, seq_len)


def find_folder(model: PathLike) -> epath.Path:
    """The folder of a run or of a Hugging Face model. A hub id is downloaded."""
    return download(model) if isinstance(model, str) and is_hub_id(model) else as_folder(model)


def _load_run(folder: epath.Path, step: int | str, dtype: str | None, seq_len: int | None) -> Model:
    run = read_run(folder)
    settings = dataclasses.replace(run.config.model, dtype=dtype or run.config.model.dtype)  # type: ignore[arg-type]
    seq_len = seq_len or run.config.data.seq_len
    settings.check_kernels(seq_len)
    mesh = MeshConfig().build(settings)
    variables = restore_variables(run.folder, find_step(run.folder, step), abstract_variables(settings, mesh))
    return Model(settings, variables, run.tokenizer, mesh, seq_len, run)


def _load_pretrained(folder: epath.Path, dtype: str | None, seq_len: int | None) -> Model:
    stored, tokenizer = open_pretrained(folder, dtype), Tokenizer.load(folder)
    settings = stored.config
    require(
        tokenizer.vocab_size <= (settings.vocab_size or 0),
        f"The tokenizer in {folder} has {tokenizer.vocab_size} tokens, but the model only {settings.vocab_size}.",
    )
    seq_len = seq_len or min(stored.context_length, LONGEST_DEFAULT_WINDOW)
    settings.check_kernels(seq_len)
    mesh = MeshConfig().build(settings)
    like = abstract_variables(settings, mesh)
    check_shapes(settings, stored.tensors, like)
    variables = read_variables(stored.tensors, like, settings.compute_dtype if dtype else None)
    return Model(
        settings,
        variables,
        tokenizer,
        mesh,
        seq_len,
        None,
        stop_ids=stored.stop_ids,
        context_length=stored.context_length,
    )
