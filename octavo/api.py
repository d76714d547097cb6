"""The public names. `import octavo` offers them all."""

from lm_core.backend.hosts import join_hosts
from lm_core.config import Config
from lm_core.data.config import DataConfig
from lm_core.errors import Diverged, UserError
from lm_core.optimizer import OptimizerConfig
from lm_core.placement import MeshConfig
from lm_core.runs.lock import RunIsLive
from lm_core.training.loop import Observer
from mlp_lm import MLPConfig
from moe_lm import TransformerConfig
from octavo.comparison.files import save_comparison
from octavo.comparison.rows import compare
from octavo.config_files import load_config
from octavo.embeddings import neighbours, plot_embeddings
from octavo.evaluation import evaluate
from octavo.exporting import export
from octavo.model import Model, load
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
    "MLPConfig",
    "MeshConfig",
    "Model",
    "Observer",
    "OptimizerConfig",
    "Range",
    "RunIsLive",
    "Sweep",
    "TransformerConfig",
    "UserError",
    "compare",
    "dry_run",
    "evaluate",
    "evaluate_tasks",
    "export",
    "join_hosts",
    "load",
    "load_config",
    "neighbours",
    "plot_embeddings",
    "prepare",
    "routing_report",
    "save_comparison",
    "speed_up",
    "sweep",
    "train",
]
