"""`octavo.load`, and the model that it returns."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_core.mesh import MeshConfig, abstract_variables
from lm_core.runs.checkpoints import find_step, restore_variables
from lm_core.runs.folder import Run, as_folder, read_run
from lm_core.sampling import Generation, Sampling, generate
from lm_core.trained import Trained
from octavo.config_files import load_config

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Model(Trained):
    """A trained model, as `train` and `load` return it."""

    run: Run

    def sample(self, prompt: str | Sequence[str] = "", num_samples: int = 1, **sampling: Any) -> Generation:
        """`num_samples` continuations of each prompt. Takes `max_tokens`, `temperature`, `top_k`, `top_p`, `seed`."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        return generate(self, [text for text in prompts for _ in range(num_samples)], Sampling(**sampling))

    def __repr__(self) -> str:
        return f"Model({str(self.run.folder)!r}, {self.config})"


def load(
    model: PathLike, *, step: int | str = "latest", dtype: str | None = None, config: PathLike | None = None
) -> Model:
    """Opens a run at "latest", "best" or a step's number, on the devices at hand.

    A run with a router of your own needs `config`, the file that defines it.
    """
    if config:
        load_config(config)
    run = read_run(as_folder(model))
    settings = dataclasses.replace(run.config.model, dtype=dtype or run.config.model.dtype)  # type: ignore[arg-type]
    settings.check_kernels(run.config.data.seq_len)
    mesh = MeshConfig().build(settings)
    variables = restore_variables(run.folder, find_step(run.folder, step), abstract_variables(settings, mesh))
    return Model(settings, variables, run.tokenizer, mesh, run.config.data.seq_len, run)
