"""The Python API. It prints nothing and installs no signal handlers, so it is at home in a notebook."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_core.config import Config
from lm_core.data.prepare import open_corpus, open_unsplit
from lm_core.data.store import Split
from lm_core.errors import require, suggest
from lm_core.mesh import MeshConfig, abstract_variables
from lm_core.runs.checkpoints import find_step, restore_variables
from lm_core.runs.folder import Run, as_folder, read_run
from lm_core.sampling import Generation, Sampling, generate
from lm_core.scoring import Score, score_split
from lm_core.trained import Trained
from lm_core.training import loop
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


def train(config: Config | PathLike, workdir: PathLike | None = None, *, observer: loop.Observer | None = None) -> Model:
    """Trains `config` in `workdir`, or resumes the run that is there.

    `config` may also be a file or a bundled name, and `workdir` is then `runs/<name>` by default.
    """
    if not isinstance(config, Config):
        config, workdir = load_config(config), workdir or default_workdir(config)
    require(workdir, "Pass a workdir: the folder for this run.")
    folder = as_folder(workdir or "")
    trained = loop.train(config, folder, observer or loop.Observer())
    return Model(**vars(trained), run=read_run(folder))


def default_workdir(config: PathLike) -> str:
    return f"runs/{Path(config).stem}"


def load(model: PathLike, *, step: int | str = "latest", dtype: str | None = None, config: PathLike | None = None) -> Model:
    """Opens a run at "latest", "best" or a step's number, on the devices at hand.

    A run with a router of your own needs `config`, the file that defines it.
    """
    if config:
        load_config(config)
    run = read_run(as_folder(model))
    settings = dataclasses.replace(run.config.model, dtype=dtype or run.config.model.dtype)  # type: ignore[arg-type]
    mesh = MeshConfig().build(settings)
    variables = restore_variables(run.folder, find_step(run.folder, step), abstract_variables(settings, mesh))
    return Model(settings, variables, run.tokenizer, mesh, run.config.data.seq_len, run)


def evaluate(
    model: Model | PathLike,
    split: str | Sequence[str] | None = None,
    *,
    data: PathLike | None = None,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Score]:
    """Scores every token of the named splits once; by default of all that the run's corpus has.

    With `data`, it scores that file, read in the run's format, under the key "data".
    """
    model = model if isinstance(model, Model) else load(model)
    run, parts = model.run, {}
    if split or data is None:
        parts = _run_splits(run, [split] if isinstance(split, str) else split)
    if data is not None:
        parts["data"] = {0: open_unsplit(dataclasses.replace(run.config.data, path=os.fspath(data)), run.tokenizer)}
    return {
        name: Score.total(
            score_split(model, part, domain=domain, batch_size=batch_size, on_progress=on_progress)
            for domain, part in domains.items()
        )
        for name, domains in parts.items()
    }


def _run_splits(run: Run, names: Sequence[str] | None) -> dict[str, dict[int, Split]]:
    """Each named split of the run's corpus, by domain."""
    corpus = open_corpus(run.config.data)
    require(
        corpus.fingerprint == run.corpus_fingerprint,
        f"{run.config.data.path} has changed since this run was trained. To score it as it is, pass it as --data.",
    )
    splits: dict[str, dict[int, Split]] = {}
    for domain, source in enumerate(corpus.sources.values()):
        for name, part in source.splits.items():
            splits.setdefault(name, {})[domain] = part
    for name in names or ():
        require(name in splits, f"This run's corpus has no split {name!r}. {suggest(name, splits)}")
    return {name: splits[name] for name in names or splits}
