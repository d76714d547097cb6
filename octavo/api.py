"""The public names. `import octavo` offers them all."""

from lm_core.backend.hosts import join_hosts
from lm_core.config import Config
from lm_core.data.config import DataConfig
from lm_core.errors import Diverged, UserError
from lm_core.loss import LossTerm
from lm_core.optimizer import OptimizerConfig
from lm_core.placement import MeshConfig
from lm_core.runs.lock import RunIsLive
from lm_core.statistics import add_loss, expose, log_statistic
from lm_core.training.observer import Observer
from lm_core.training.step import train_step
from mlp_lm import MLPConfig
from moe_lm import Override, TransformerConfig
from octavo.checking import check
from octavo.comparison.files import save_comparison
from octavo.comparison.rows import compare
from octavo.config_files import load_config
from octavo.embeddings import neighbours, plot_embeddings
from octavo.evaluation import evaluate
from octavo.exporting import export
from octavo.loading import load
from octavo.loops import Experiment
from octavo.model import Model
from octavo.preparation import prepare
from octavo.routing import routing_report
from octavo.sizing import dry_run
from octavo.speedups import speed_up
from octavo.sweeps.running import sweep
from octavo.sweeps.space import Range, Sweep
from octavo.tasks import evaluate_tasks
from octavo.training import train

__all__ = [
    "Config",
    "DataConfig",
    "Diverged",
    "Experiment",
    "LossTerm",
    "MLPConfig",
    "MeshConfig",
    "Model",
    "Observer",
    "OptimizerConfig",
    "Override",
    "Range",
    "RunIsLive",
    "Sweep",
    "TransformerConfig",
    "UserError",
    "add_loss",
    "check",
    "compare",
    "dry_run",
    "evaluate",
    "evaluate_tasks",
    "export",
    "expose",
    "join_hosts",
    "load",
    "load_config",
    "log_statistic",
    "neighbours",
    "plot_embeddings",
    "prepare",
    "routing_report",
    "save_comparison",
    "speed_up",
    "sweep",
    "train",
    "train_step",
]
