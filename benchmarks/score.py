"""Scoring tokens per second: the `eval` command against transformers, with the same weights on the same split."""

import dataclasses
import functools
import itertools
import sys
import tempfile
import time

import tyro

import octavo
from benchmarks import peer
from benchmarks.harness import print_ratio, race, run_command, run_training
from benchmarks.shapes import SHAPES, Shape
from octavo.config_files import override


def time_octavo(run: str, tokens: int) -> float:
    """From the time that the test split adds to the command, so that start-up does not count."""
    without = run_command("eval", f"--model={run}", "--split", "validation")
    return tokens / (run_command("eval", f"--model={run}", "--split", "validation", "test") - without)


def time_transformers(config: octavo.Config, folder: str, setting: peer.Setting, batch_size: int) -> float:
    import transformers

    # The window is the whole row, and would only cost transformers its fastest attention.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", sliding_window=None)
    model = setting.prepare(loaded)
    test, warm_up = peer.split_of(config, "test"), peer.split_of(config, "validation")
    peer.score(model, setting, dataclasses.replace(warm_up, tokens=8192), config.data.seq_len, batch_size)
    started = time.perf_counter()
    loss = peer.score(model, setting, test, config.data.seq_len, batch_size)
    seconds = time.perf_counter() - started
    print(f"loss {loss:.4f}", file=sys.stderr)
    return test.tokens / seconds


def main(shape: Shape = "M", batch_sizes: tuple[int, ...] = (8, 16), rounds: int = 3) -> None:
    """Times scoring on one shape, after 10 steps of training.

    Args:
        shape: See benchmarks/shapes.py.
        batch_sizes: Those that transformers tries. Octavo uses its default.
        rounds: Times that each contender runs.
    """
    config = override(SHAPES[shape], {"steps": 10, "eval_tokens": 1, "sample_every": None})
    with tempfile.TemporaryDirectory() as folder:
        run, exported = f"{folder}/run", f"{folder}/exported"
        run_training(config, run)
        run_command("export", f"--model={run}", f"--out={exported}")
        run_command("eval", f"--model={run}", "--split", "validation")  # Compiles.
        contenders = {"octavo": functools.partial(time_octavo, run, peer.split_of(config, "test").tokens)}
        for setting, size in itertools.product(peer.cpu_settings(), batch_sizes):
            contenders[f"{setting}, batch {size}"] = functools.partial(
                time_transformers, config, exported, setting, size
            )
        print_ratio(race(contenders, rounds, "tokens/s"), "octavo", "transformers")


if __name__ == "__main__":
    tyro.cli(main)
