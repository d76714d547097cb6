"""`octavo.train`. It prints nothing and installs no signal handlers, so it is at home in a notebook."""

from pathlib import Path

from lm_core.config import Config
from lm_core.errors import require
from lm_core.runs.folder import as_folder, read_run
from lm_core.training import loop
from octavo.config_files import load_config
from octavo.model import Model, PathLike


def train(
    config: Config | PathLike, workdir: PathLike | None = None, *, observer: loop.Observer | None = None
) -> Model:
    """Trains `config` in `workdir`, or resumes the run that is there.

    `config` may also be a file or a bundled name, and `workdir` is then `runs/<name>` by default.
    """
    if not isinstance(config, Config):
        workdir, config = workdir or default_workdir(config), load_config(config)
    require(workdir, "Pass a workdir: the folder for this run.")
    folder = as_folder(workdir or "")
    trained = loop.train(config, folder, observer or loop.Observer())
    return Model(**vars(trained), run=read_run(folder))


def default_workdir(config: PathLike) -> str:
    return f"runs/{Path(config).stem}"
