"""What the studies share: their text, a small model, and turning a sweep into a table."""

import statistics
import tempfile
from collections.abc import Iterable, Sequence

import octavo
from lm_core.runs.folder import read_metrics
from lm_core.storage.files import as_folder
from octavo.comparison.rows import Row
from octavo.config_files import override

SEEDS = (0, 1, 2)

# docs/results.md says where to get these.
PROSE = "data/domains/prose_moby_dick.txt"
WIKIPEDIA = "data/domains/wikipedia_*.txt"
MATHS = "data/domains/gsm8k_train.jsonl"
RUSSIAN = "data/domains/russian_tolstoy_resurrection.txt"
BLIMP = "data/tasks/blimp"


def small_transformer() -> octavo.Config:
    """A third of an epoch of English, so that no model wins by resisting overfitting."""
    return octavo.Config(
        model=octavo.TransformerConfig(dim=48, expert_dim=96, num_layers=2, rope_base=1000, init_std=0.05),
        data=octavo.DataConfig(path=(PROSE, WIKIPEDIA), vocab_size=512, seq_len=64),
        optimizer=octavo.OptimizerConfig(
            learning_rate=8e-3, schedule="wsd", warmup=0.05, cooldown=0.6, weight_decay=0.1
        ),
        steps=600,
        batch_size=16,
        log_every=50,
        eval_every=10_000,
        sample_every=None,
    )


def run(name: str, config: octavo.Config, sweep: octavo.Sweep) -> list[tuple[Row, list[octavo.Model]]]:
    """Trains what is left of a study. Returns each setting's pooled scores and its models, in the sweep's order."""
    folders = [str(trial.folder) for trial in octavo.sweep(config, sweep, f"runs/{name}-sweep")]
    rows = sorted(octavo.compare(folders), key=lambda row: folders.index(row.runs[0].folder))
    return [(row, [octavo.load(trial.folder) for trial in row.runs]) for row in rows]


def config_of(model: octavo.Model) -> octavo.Config:
    assert model.run
    return model.run.config


def training_speed(config: octavo.Config) -> float:
    """Tokens per second, timed afresh: the sweep may have shared its machine."""
    with tempfile.TemporaryDirectory() as folder:
        octavo.train(override(config, {"steps": 100, "log_every": 10, "eval_tokens": 1}), folder)
        return statistics.median(record["tokens_per_second"] for record in read_metrics(as_folder(folder)))


def pooled(row: Row, metric: str, digits: int = 3) -> str:
    mean, deviation = row.metrics[metric]
    return f"{mean:.{digits}f} ± {deviation:.{digits}f}"


def spread(values: Sequence[float], digits: int = 3) -> str:
    return f"{statistics.fmean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def print_table(rows: Iterable[dict[str, object]]) -> None:
    """In Markdown."""
    for number, row in enumerate(rows):
        if number == 0:
            print("|", " | ".join(row), "|\n|" + "---|" * len(row))
        print("|", " | ".join(map(str, row.values())), "|", flush=True)
