"""How long a user waits before anything happens: for each command's help, and for the first step of a run."""

import statistics
import subprocess
import sys
import tempfile
import time

import tyro

from benchmarks.harness import caches, run_command
from octavo.commands import COMMANDS


def first_step(config: str) -> float:
    """Seconds until the run reports its first step, which only `log_every=1` makes it do."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "octavo", "train", f"--config={config}", "--config.log_every=1"]
        started = time.perf_counter()
        with subprocess.Popen([*command, f"--workdir={folder}"], stderr=subprocess.PIPE, text=True) as run:
            next(line for line in run.stderr or () if line.startswith("step 1/"))
            run.kill()
            return time.perf_counter() - started


def main(config: str = "moe", rounds: int = 3) -> None:
    """Prints medians in seconds."""
    for command in sorted(COMMANDS.keys() - {"lm_eval"}):  # Its help is the harness's own.
        print(f"{command} --help: {statistics.median(run_command(command, '--help') for _ in range(rounds)):.2f}")
    with caches(empty=True):
        print(f"first step of {config}, empty caches, once: {first_step(config):.1f}")
        print(
            f"first step of {config}, warm caches: {statistics.median(first_step(config) for _ in range(rounds)):.1f}"
        )


if __name__ == "__main__":
    tyro.cli(main)
