"""A 12-trial sweep of the MLP against the same 12 trials as separate commands."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time

import tyro

from benchmarks.harness import print_ratio, race

GRID = {"optimizer.learning_rate": (0.003, 0.01), "model.hidden_dim": (100, 200), "seed": (0, 1, 2)}
TRIALS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]


def time_commands(commands: list[list[str]], config: str, warm: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ if warm else {**os.environ, "OCTAVO_CACHE": f"{folder}/cache"}
        started = time.perf_counter()
        for number, command in enumerate(commands):
            workdir = f"--workdir={folder}/{'trials' if command[0] == 'sweep' else number}"
            arguments = [sys.executable, "-m", "octavo", *command, f"--config={config}", workdir]
            subprocess.run(arguments, check=True, capture_output=True, env=environment)
        return 60 * len(TRIALS) / (time.perf_counter() - started)


def main(config: str = "mlp", rounds: int = 3, warm: bool = False) -> None:
    """Each side starts with empty caches, or with `warm` uses those that an earlier round or run has filled."""
    sweep = [["sweep", "--grid", *(f"{key}={','.join(map(str, values))}" for key, values in GRID.items())]]
    separate = [["train", *(f"--config.{key}={value}" for key, value in trial.items())] for trial in TRIALS]
    contenders = {
        "one sweep": functools.partial(time_commands, sweep, config, warm),
        "separate commands": functools.partial(time_commands, separate, config, warm),
    }
    results = race(dict(contenders), rounds, "trials/minute")
    print_ratio(results, "one sweep", "separate")


if __name__ == "__main__":
    tyro.cli(main)
