"""`octavo.train`. It prints nothing and installs no signal handlers, so it is at home in a notebook."""

from pathlib import Path

from lm_core.config import Config
from lm_core.errors import require
from lm_core.runs.folder import read_run
from lm_core.storage.files import as_folder
from lm_core.storage.paths import PathLike
from lm_core.training import session
from lm_core.training.loop import Observer
from lm_core.training.plan import Plan, make_plan
from octavo.config_files import load_config
from octavo.model import Model, load


def train(config: Config | PathLike, workdir: PathLike | None = None, *, observer: Observer | None = None) -> Model:
    """Trains `config` in `workdir`, or resumes the run that is there.

    `config` may also be a file or a bundled name, and `workdir` is then `runs/<name>` by default.
    Raises `RunIsLive` if another trainer has the folder, and `Diverged` at a loss that is not finite.
    """
    if not isinstance(config, Config):
        workdir, config = workdir or default_workdir(config), load_config(config)
    require(workdir, "Pass a workdir: the folder for this run.")
    folder = as_folder(workdir or "")
    trained = session.train(config, folder, observer or Observer(), _load_parent)
    return Model(**vars(trained), run=read_run(folder))


def plan(config: Config, workdir: PathLike) -> Plan:
    """Refuses whatever `train` would refuse, a live folder aside, and writes nothing there."""
    return make_plan(config, as_folder(workdir), _load_parent)


def default_workdir(config: PathLike) -> str:
    return f"runs/{Path(config).stem}"


def _load_parent(name: str, step: int | str) -> Model:
    return load(name, step=step, dtype="float32", kernel="cpu")  # It computes nothing, so no kernel needs checking.
