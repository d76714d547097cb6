"""Training tokens a second: the `train` command against transformers' Mixtral, both with AdamW."""

import contextlib
import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import octavo
from benchmarks.harness import print_ratio, race
from benchmarks.shapes import SHAPES, mixtral
from lm_core.data.batches import Layout, training_windows
from lm_core.data.prepare import open_corpus
from lm_core.precision import fastest_dtype
from lm_core.runs.folder import as_folder, read_metrics
from octavo.config_files import override

WARMUP_STEPS = 10


def time_octavo(config: octavo.Config) -> float:
    """By the clock in the run's own log: from the end of the warm-up to the last log before validation."""
    with tempfile.TemporaryDirectory() as folder:
        stored = override(config, {"eval_tokens": 1, "sample_every": None, "log_every": WARMUP_STEPS}).to_json()
        file = Path(folder, "shape.py")
        file.write_text(f"import octavo\ndef get_config():\n    return octavo.Config.from_json({stored!r})\n")
        command = [sys.executable, "-m", "octavo", "train", f"--config={file}", f"--workdir={folder}/run"]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            raise RuntimeError(finished.stderr)
        first, *_, last, _ = read_metrics(as_folder(f"{folder}/run"))
    return (last["tokens"] - first["tokens"]) / (last["time"] - first["time"])


def time_transformers(
    config: octavo.Config, experts: str, dtype: str, device: str = "cpu", compiled: bool = False
) -> float:
    import torch

    model = mixtral(config.model, experts_implementation=experts).to(device).train()
    if dtype == "bfloat16 weights":  # grouped_mm ignores autocast, so only this way does it run in bfloat16.
        model.bfloat16()
    if compiled:
        model.compile()
    settings = config.optimizer
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, (settings.beta1, settings.beta2), weight_decay=0.1, fused=True
    )
    corpus, layout = open_corpus(config.data), Layout(config.data.seq_len, 0, 0, 0)
    for step in range(config.steps):
        if step == WARMUP_STEPS:
            started = time.perf_counter()
        rows = step * config.batch_size + np.arange(config.batch_size)
        tokens = torch.tensor(training_windows(corpus, layout, config.seed, rows).tokens[:, :-1], device=device).long()
        with torch.autocast(device, torch.bfloat16) if dtype == "bfloat16" else contextlib.nullcontext():
            loss = model(tokens, labels=tokens, output_router_logits=True, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    return (config.steps - WARMUP_STEPS) * config.tokens_per_step / (time.perf_counter() - started)


def main(
    shape: Literal["S", "M", "L", "G", "fine"] = "M", steps: int = 21, rounds: int = 3, sparsity: bool = False
) -> None:
    """Times training on one shape.

    Args:
        shape: See benchmarks/shapes.py.
        steps: Steps in each round, at least 21. The first 10 are not timed.
        rounds: Turns that each contender takes.
        sparsity: Compare with Octavo's own all-experts and dense models, in place of transformers.
    """
    config = override(SHAPES[shape], {"steps": steps})
    model: Any = config.model
    contenders: dict[str, Callable[[], float]] = {"octavo": functools.partial(time_octavo, config)}
    if sparsity:
        others = {
            "every expert": {"model.top_k": model.num_experts},
            "dense, equal active FLOPs": {"model.num_experts": 1, "model.expert_dim": model.top_k * model.expert_dim},
        }
        contenders |= {name: functools.partial(time_octavo, override(config, c)) for name, c in others.items()}
        peers = list(others)
    else:
        # Without hardware for it, PyTorch's bfloat16 is about a hundred times slower.
        dtypes = ["float32", "bfloat16", "bfloat16 weights"] if fastest_dtype() == "bfloat16" else ["float32"]
        for experts, dtype in itertools.product(("eager", "grouped_mm"), dtypes):
            contenders[f"transformers {experts} {dtype}"] = functools.partial(time_transformers, config, experts, dtype)
        peers = ["transformers"]
    results = race(contenders, rounds, "tokens/s")
    for peer in peers:
        print_ratio(results, "octavo", peer)


if __name__ == "__main__":
    tyro.cli(main)
