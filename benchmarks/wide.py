"""Every command on a small and a large input, and training on shapes that nothing was tuned to."""

import functools
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import tyro

from benchmarks.harness import in_a_process, resident_peak, run_command, run_training
from benchmarks.shapes import SHAPES
from benchmarks.train import logged_speed
from lm_core.backend.hardware import peak_flops
from lm_core.backend.precision import fastest_dtype
from moe_lm.routers import ByDomain
from octavo.config_files import override

ODD_WIDTHS = {"dim": 200, "num_heads": 5, "num_kv_heads": 1, "expert_dim": 333, "num_experts": 7, "top_k": 3}
TRAINING: dict[str, dict[str, Any]] = {
    "odd widths": {f"model.{name}": size for name, size in ODD_WIDTHS.items()} | {"data.seq_len": 301, "batch_size": 7},
    "context 4,096": {"data.seq_len": 4096, "batch_size": 1},
    "vocabulary 50,000": {"model.vocab_size": 50_000},
    "collapsed routing": {"model.router": ByDomain(groups=4)},  # One domain, so two experts get every token.
    "32 layers": {"model.num_layers": 32, "model.dim": 128, "model.expert_dim": 128},
    "batch 1": {"batch_size": 1},
}
"""Changes to shape M."""


def train(name: str) -> str:
    config = override(SHAPES["M"], TRAINING[name] | {"steps": 7, "log_every": 2, "eval_tokens": 1})
    with tempfile.TemporaryDirectory() as folder:
        seconds = run_training(config, folder, empty_caches=True)
        speed = logged_speed(folder)
    overhead, megabytes = seconds - config.steps * config.tokens_per_step / speed, resident_peak() / 1e6
    share = speed * config.model.flops_per_token(config.data.seq_len) / peak_flops(fastest_dtype())
    return f"{speed:,.0f} tokens/s, {share:.0%} of the matmul peak, {overhead:.0f} s outside steps, {megabytes:,.0f} MB"


def command(*arguments: str) -> str:
    return f"{run_command(*arguments):.1f} s, {resident_peak() / 1e6:,.0f} MB"


def write_source_code(folder: Path, megabytes: float) -> Path:
    """Packages of the standard library, which `builtin:python` leaves out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-r]*/**/*.py")) * 3
    text = b"".join(file.read_bytes() for file in files).decode("ascii", "ignore")
    (path := folder / f"{megabytes}.txt").write_text(text[: int(megabytes * 1e6)])
    return path


def commands(folder: Path) -> dict[str, tuple[str, ...]]:
    """On a briefly trained `moe` config, and on the standard library's source."""
    model = f"--model={folder}/run"
    cases: dict[str, tuple[str, ...]] = {}
    run_command("train", "--config=moe", "--config.steps=20", f"--workdir={folder}/run")
    for megabytes in (0.1, 1, 10):
        path = write_source_code(folder, megabytes)
        cases[f"routing, {megabytes} MB"] = "routing", model, "--data", f"code={path}", f"--out={folder}/{megabytes}"
        if megabytes < 10:
            cases[f"eval, {megabytes} MB"] = "eval", model, f"--data={path}"
    for count, length in ((1, 100), (100, 100), (1000, 100), (1, 10_000)):
        cases[f"sample, {count:,} of {length:,} tokens"] = (
            "sample",
            model,
            f"--num_samples={count}",
            f"--max_tokens={length}",
        )
    cases["sample, 1,000 after a prompt of 1,000 characters"] = (
        "sample",
        model,
        f"--prompt={path.read_text()[:1000]}",
        "--num_samples=1000",
        "--max_tokens=10",
    )
    cases["export"] = "export", model, f"--out={folder}/exported"
    cases["embeddings"] = "embeddings", model, f"--out={folder}/embeddings.png"
    cases["compare"] = "compare", f"{folder}/run", f"--out={folder}/compared"
    return dict(sorted(cases.items()))


def main(training: bool = False) -> None:
    """Times each case once.

    Args:
        training: Time the training shapes, in place of the other commands.
    """
    with tempfile.TemporaryDirectory() as folder:
        if training:
            cases = {name: functools.partial(train, name) for name in TRAINING}
        else:
            cases = {name: functools.partial(command, *flags) for name, flags in commands(Path(folder)).items()}
        for name, case in cases.items():
            print(f"{name:<52}{in_a_process(case)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
