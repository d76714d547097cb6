"""Decoding one sequence, against transformers and llama.cpp: `python -m benchmarks.decode --shape M`.

All contenders read the same weights, start from one token and are warmed up. Tokens are drawn at temperature 1, because
a random model's greedy tokens repeat, and their experts would never leave the processor's cache.
"""

import functools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import octavo
from benchmarks.checkpoints import active_bytes, as_gguf, checkpoint, fill_page_cache
from benchmarks.harness import print_ratio, race

REPEATS = 3


def time_octavo(folder: Path, tokens: int) -> float:
    model = octavo.load(folder)
    model.sample(max_tokens=tokens)
    return statistics.median(model.sample(max_tokens=tokens, seed=seed).tokens_per_second for seed in range(REPEATS))


def time_transformers(folder: Path, tokens: int, repeats: int = REPEATS, **options: Any) -> float:
    import torch
    import transformers

    fill_page_cache(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    start = torch.zeros((1, 1), dtype=torch.long)

    def speed(count: int) -> float:
        started = time.perf_counter()
        model.generate(start, attention_mask=start + 1, max_new_tokens=count, do_sample=True, top_k=None)
        return count / (time.perf_counter() - started)

    speed(8)
    return statistics.median(speed(tokens) for _ in range(repeats))


def time_llama_cpp(llama_bench: Path, gguf: Path, tokens: int) -> float:
    """llama-bench feeds random tokens, so it does not pay for drawing them."""
    fill_page_cache(gguf)
    flags = ["-m", gguf, "-p", 0, "-n", tokens, "-r", REPEATS, "-t", os.cpu_count(), "-o", "json"]
    output = subprocess.run([llama_bench, *map(str, flags)], capture_output=True, check=True).stdout
    return statistics.median(json.loads(output)[0]["samples_ts"])


def memory_bandwidth() -> float:
    """Bytes per second at which BLAS reads a matrix of 1 GB on all cores."""
    matrix, vector, seconds = np.ones((2**16, 2**12), np.float32), np.ones(2**12, np.float32), []
    for _ in range(10):
        started = time.perf_counter()
        matrix @ vector
        seconds.append(time.perf_counter() - started)
    return matrix.nbytes / min(seconds)


def main(
    shape: Literal["S", "M", "L", "G"] = "M",
    dtype: Literal["float32", "bfloat16"] = "float32",
    tokens: int = 128,
    rounds: int = 3,
    experts: tuple[str, ...] = ("eager", "grouped_mm"),
    llama_bench: Path | None = None,
) -> None:
    """Times decoding on one shape.

    Args:
        shape: See benchmarks/shapes.py.
        dtype: Of the weights and the matmuls.
        tokens: New tokens in a sample.
        rounds: Times that each contender runs.
        experts: transformers' implementations to try.
        llama_bench: llama.cpp's program of that name. Its weights are written with the `gguf` package.
    """
    folder = checkpoint(shape, dtype)
    contenders: dict[str, Callable[[], float]] = {"octavo": functools.partial(time_octavo, folder, tokens)}
    for name in experts:
        peer = functools.partial(time_transformers, folder, tokens, experts_implementation=name)
        contenders[f"transformers {name}"] = peer
    if llama_bench:
        contenders["llama.cpp"] = functools.partial(time_llama_cpp, llama_bench, as_gguf(folder), tokens)
    results = race(contenders, rounds, "tokens/s")
    for prefix in sorted({name.split()[0] for name in contenders} - {"octavo"}):
        print_ratio(results, "octavo", prefix)
    read, available = results["octavo"].speed * active_bytes(shape, dtype, embedding=False), memory_bandwidth()
    print(f"octavo reads {read / 1e9:.1f} GB/s of weights: {read / available:.0%} of {available / 1e9:.1f} GB/s")


if __name__ == "__main__":
    tyro.cli(main)
