"""A 12-trial sweep of the MLP against the same 12 trials as separate commands."""

import functools
import itertools
import tempfile

import tyro

from benchmarks.harness import caches, print_ratio, race, run_command

GRID = {"optimizer.learning_rate": (0.003, 0.01), "model.hidden_dim": (100, 200), "seed": (0, 1, 2)}
TRIALS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]


def time_commands(commands: list[list[str]], config: str, warm: bool) -> float:
    with tempfile.TemporaryDirectory() as folder, caches(empty=not warm):
        seconds = sum(
            run_command(*command, f"--config={config}", f"--workdir={folder}/{number}")
            for number, command in enumerate(commands)
        )
        return 60 * len(TRIALS) / seconds


def main(config: str = "mlp", rounds: int = 3, warm: bool = False) -> None:
    """Each side starts with empty caches, or with `warm` uses those that an earlier round or run has filled."""
    sweep = [["sweep", "--grid", *(f"{key}={','.join(map(str, values))}" for key, values in GRID.items())]]
    separate = [["train", *(f"--config.{key}={value}" for key, value in trial.items())] for trial in TRIALS]
    contenders = {
        "one sweep": functools.partial(time_commands, sweep, config, warm),
        "separate commands": functools.partial(time_commands, separate, config, warm),
    }
    results = race(contenders, rounds, "trials/minute")
    print_ratio(results, "one sweep", "separate")


if __name__ == "__main__":
    tyro.cli(main)
