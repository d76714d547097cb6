"""Checks one GPU: its kernels against the plain loop, then training in bfloat16 beside transformers' Mixtral."""

import functools
import itertools
import os
import sys
from typing import Any

import jax
import tyro

import octavo
from benchmarks import peer
from benchmarks.harness import in_a_process, print_ratio, race
from benchmarks.shapes import SHAPES, Shape
from benchmarks.train import WARMUP_STEPS, print_utilisation, time_octavo, time_transformers
from lm_core.backend.hardware import peak_flops
from moe_lm.kernels.check import check_kernels
from octavo.config_files import override


def check_device(config: Any) -> tuple[str, str, float, dict[str, float]]:
    """The platform, the device's name, its peak FLOP/s, and each kernel's worst error."""
    device, seq_len = jax.devices()[0], config.data.seq_len
    errors = check_kernels(config.model.resolve(config.model.vocab_size, seq_len), config.model.expert, seq_len)
    return device.platform, device.device_kind, peak_flops("bfloat16"), errors


def device_peak() -> float:
    """Bytes, by the count of whichever library this process has trained with."""
    if torch := sys.modules.get("torch"):
        return torch.cuda.max_memory_allocated()
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def main(shape: Shape = "G", steps: int = 61, rounds: int = 3, cpu: bool = False) -> None:
    """Exits with 1 if a kernel is wrong, or if transformers cannot run.

    Args:
        shape: See benchmarks/shapes.py.
        steps: Steps in each round, at least 21. The first 10 are not timed.
        rounds: Times that each contender runs.
        cpu: Try the script on a tiny model, without a GPU. The figures then mean nothing.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = {"steps": max(steps, 2 * WARMUP_STEPS + 1), "model.dtype": "bfloat16", "model.kernel": "gpu"}
    tiny = {"model.num_layers": 1, "model.expert_dim": 32, "batch_size": 1}
    config = override(SHAPES["S"], settings | tiny) if cpu else override(SHAPES[shape], settings)
    try:
        platform, name, peak, errors = in_a_process(check_device, config)
    except octavo.UserError as error:
        sys.exit(str(error))
    on_gpu = platform == "gpu"
    if not (on_gpu or cpu):
        sys.exit("JAX sees no GPU. Install the `cuda` extra, or pass --cpu to try the script.")
    print(name)
    for kernel, worst in errors.items():
        print(f"{kernel}: every row within {worst:.1%} of the plain loop, gradients included")
    if "attention" not in errors:
        print("attention: the plain path, because cuDNN's does not run here")

    choices = itertools.product(("eager", "grouped_mm"), ("bfloat16", "bfloat16 weights"), ("cuda",), (False, True))
    peer_settings = itertools.starmap(peer.Setting, choices) if on_gpu else [peer.Setting("eager")]
    peers = {str(setting): functools.partial(time_transformers, config, setting) for setting in peer_settings}
    contenders = {"octavo": functools.partial(time_octavo, config, octavo.train), **peers}
    results = race(contenders, rounds, "tokens/s", device_peak if on_gpu else None, may_fail=peers)
    print_utilisation(results, config, peak)
    if len(results) == 1:
        sys.exit("No setting of transformers ran, so there is nothing to compare with.")
    print_ratio(results, "octavo", "transformers")


if __name__ == "__main__":
    tyro.cli(main)
