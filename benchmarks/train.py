"""Training tokens per second: the `train` command against transformers' Mixtral, both with AdamW."""

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any, Literal

import tyro

import octavo
from benchmarks import peer
from benchmarks.harness import Result, in_a_process, print_ratio, race, run_training
from benchmarks.shapes import SHAPES, Shape
from lm_core.backend.hardware import peak_flops
from lm_core.backend.precision import fastest_dtype
from lm_core.runs.folder import read_metrics
from lm_core.storage.files import as_folder
from octavo.config_files import override

WARMUP_STEPS = 10


def time_octavo(config: octavo.Config, train: Callable[[octavo.Config, str], Any] = run_training) -> float:
    with tempfile.TemporaryDirectory() as folder:
        train(override(config, {"eval_tokens": 1, "sample_every": None, "log_every": WARMUP_STEPS}), folder)
        return logged_speed(folder)


def logged_speed(run: str) -> float:
    """By the clock in the run's own log: from its first line, the warm-up, to the last before validation."""
    first, *_, last, _ = read_metrics(as_folder(run))
    return (last["tokens"] - first["tokens"]) / (last["time"] - first["time"])


def time_transformers(config: octavo.Config, setting: peer.Setting) -> float:
    """Over the same steps as `time_octavo`."""
    last = (config.steps - 1) // WARMUP_STEPS * WARMUP_STEPS
    steps = peer.train(peer.mixtral(config, setting), config, setting, [config.optimizer.learning_rate] * last)
    times = {step: time.perf_counter() for step in steps}
    return (last - WARMUP_STEPS) * config.tokens_per_step / (times[last] - times[WARMUP_STEPS])


def print_utilisation(results: dict[str, Result], config: octavo.Config, peak: float) -> None:
    flops = config.model.flops_per_token(config.data.seq_len)
    print(f"At the matmul peak, {peak / 1e9:,.0f} GFLOP/s, this model would make {peak / flops:,.0f} tokens/s.")
    for name, result in results.items():
        print(f"{name:<52}{result.speed * flops / peak:>8.1%} of that")


def main(
    shape: Shape = "M",
    against: Literal["transformers", "dense", "every_expert"] = "transformers",
    steps: int = 21,
    rounds: int = 3,
) -> None:
    """Times training on one shape.

    Args:
        shape: See benchmarks/shapes.py.
        against: transformers, or Octavo's own model that is dense with equal active FLOPs or that runs every expert.
        steps: Steps in each round, at least 21. The first 10 are not timed.
        rounds: Times that each contender runs.
    """
    config = override(SHAPES[shape], {"steps": max(steps, 2 * WARMUP_STEPS + 1)})
    model: Any = config.model
    variants = {
        "dense": {"model.num_experts": 1, "model.expert_dim": model.top_k * model.expert_dim},
        "every_expert": {"model.top_k": model.num_experts},
    }
    contenders = {"octavo": functools.partial(time_octavo, config)}
    if against in variants:
        contenders[against] = functools.partial(time_octavo, override(config, variants[against]))
    else:
        contenders |= {str(s): functools.partial(time_transformers, config, s) for s in peer.cpu_settings()}
    results = race(contenders, rounds, "tokens/s")
    print_ratio(results, "octavo", against)
    if against not in variants:
        print_utilisation(results, config, in_a_process(peak_flops, fastest_dtype()))


if __name__ == "__main__":
    tyro.cli(main)
