"""Checks one GPU: its kernels against the plain loop, then training in bfloat16 beside transformers' Mixtral.

Every part runs in a process of its own, because JAX and PyTorch each keep the memory that they have taken.
"""

import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Literal, TypeVar

import jax
import tyro

import octavo
from benchmarks.harness import Result, print_ratio
from benchmarks.shapes import SHAPES
from benchmarks.train import WARMUP_STEPS, time_transformers
from lm_core.hardware import peak_flops
from lm_core.runs.folder import as_folder, read_metrics
from moe_lm.kernel_check import check
from octavo.config_files import override

T = TypeVar("T")


def check_device(config: Any) -> tuple[str, str, float, dict[str, float]]:
    """The platform, the device's name, its peak FLOP/s, and each kernel's worst error."""
    device, seq_len = jax.devices()[0], config.data.seq_len
    errors = check(config.model.resolve(config.model.vocab_size, seq_len), seq_len)
    return device.platform, device.device_kind, peak_flops("bfloat16"), errors


def run_octavo(config: octavo.Config) -> tuple[float, float]:
    """Tokens a second by the run's own log, whose first line is warm-up, and peak bytes on the device."""
    with tempfile.TemporaryDirectory() as folder:
        octavo.train(override(config, {"eval_tokens": 1, "sample_every": None, "log_every": WARMUP_STEPS}), folder)
        first, *_, last, _ = read_metrics(as_folder(folder))
    speed = (last["tokens"] - first["tokens"]) / (last["time"] - first["time"])
    return speed, (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", float("nan"))


def run_transformers(
    config: octavo.Config, experts: str, dtype: str, compiled: bool, on_gpu: bool
) -> tuple[float, float]:
    import torch

    if not on_gpu:  # Most CPUs emulate bfloat16, a hundred times slower.
        return time_transformers(config, experts, "float32"), float("nan")
    return time_transformers(config, experts, dtype, "cuda", compiled), torch.cuda.max_memory_allocated()


def in_a_process(function: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()


def main(shape: Literal["S", "M", "L", "G", "fine"] = "G", steps: int = 60, rounds: int = 3, cpu: bool = False) -> None:
    """Exits with 1 if a kernel is wrong, or if transformers cannot run.

    Args:
        shape: See benchmarks/shapes.py.
        steps: Steps in each round; at least 30.
        rounds: Turns that each contender takes.
        cpu: Try the script on a tiny model, without a GPU. The figures then mean nothing.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = {"steps": max(steps, 3 * WARMUP_STEPS), "model.dtype": "bfloat16", "model.kernel": "gpu"}
    tiny = {"model.num_layers": 1, "model.expert_dim": 32, "batch_size": 1}
    config = override(SHAPES["S"], settings | tiny) if cpu else override(SHAPES[shape], settings)
    try:
        platform, name, peak, errors = in_a_process(functools.partial(check_device, config))
    except octavo.UserError as error:
        sys.exit(str(error))
    on_gpu = platform == "gpu"
    if not (on_gpu or cpu):
        sys.exit("JAX sees no GPU. Install the `cuda` extra, or pass --cpu to try the script.")
    print(f"{name}: peak {peak / 1e12:,.1f} TFLOP/s")
    for kernel, worst in errors.items():
        print(f"{kernel}: every row within {worst:.1%} of the plain loop, gradients included")
    if "attention" not in errors:
        print("attention: the plain path, because cuDNN's does not run here")

    contenders = {"octavo": functools.partial(run_octavo, config)}
    variants = (("bfloat16", "bfloat16 weights"), (False, True)) if on_gpu else (("float32",), (False,))
    for experts, (dtype, compiled) in itertools.product(("eager", "grouped_mm"), itertools.product(*variants)):
        label = f"transformers {experts} {dtype}{' compiled' * compiled}"
        contenders[label] = functools.partial(run_transformers, config, experts, dtype, compiled, on_gpu)
    results = _take_turns(contenders, rounds)
    for label, result in results.items():
        mfu = result.speed * config.model.flops_per_token(config.data.seq_len) / peak
        speeds = f"{result.speed:>10,.0f} tokens/s (sd {statistics.pstdev(result.speeds):,.0f})"
        print(f"{label:<52}{speeds:<34}MFU {mfu:<8.1%}peak {result.peak_megabytes:,.0f} MB")
    if len(results) == 1:
        sys.exit("No setting of transformers ran, so there is nothing to compare with.")
    print_ratio(results, "octavo", "transformers")


def _take_turns(contenders: dict[str, Any], rounds: int) -> dict[str, Result]:
    """A setting of transformers that this card cannot run is reported and left out."""
    measured: dict[str, list[tuple[float, float]]] = {label: [] for label in contenders}
    for _ in range(rounds):
        for label in list(measured):
            try:
                measured[label].append(in_a_process(contenders[label]))
            except Exception as error:
                if label == "octavo":
                    raise
                print(f"{label} failed: {error!r}")
                del measured[label]
    return {label: Result([s for s, _ in runs], max(m for _, m in runs) / 1e6) for label, runs in measured.items()}


if __name__ == "__main__":
    tyro.cli(main)
