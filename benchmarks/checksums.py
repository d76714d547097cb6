"""What checksums add to saving and loading a checkpoint. The files are in the page cache, where loading is fastest."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import tyro

from benchmarks.harness import in_a_process
from lm_core.optimizer import TrainState
from lm_core.runs import checksums
from lm_core.runs.checkpoints import Checkpoints, Progress, find_step, restore_state
from lm_core.storage.files import as_folder

MATRIX = (1000, 2000)


def state_of(megabytes: int, matrix: Callable[[], object]) -> TrainState:
    """Weights and two moments."""
    trees = [{f"w{i}": matrix() for i in range(megabytes // 24)} for _ in range(3)]
    return TrainState(jax.numpy.int32(1), {"params": trees[0]}, trees[1:])


def seconds(action: Callable[[], object], checks: bool) -> tuple[float, float]:
    """By the clock, and of all cores."""
    checksums._read_checksum.cache_clear()
    with contextlib.nullcontext() if checks else mock.patch.object(checksums, "_checksums", return_value={}):
        wall, cpu = time.perf_counter(), time.process_time()
        action()
        return time.perf_counter() - wall, time.process_time() - cpu


def save(folder: str, state: TrainState, checks: bool) -> tuple[float, float]:
    with contextlib.closing(Checkpoints(as_folder(folder), 0)) as checkpoints:

        def action() -> None:
            checkpoints.save(state, Progress(), {}, is_kept=True, before_receipt=lambda: None)
            checkpoints.wait()

        checkpoints.prepare()
        checkpoints.wait()
        return seconds(action, checks)


def load_twice(folder: str, megabytes: int, checks: bool) -> list[tuple[float, float]]:
    """The first load of a process, as in every command, also imports Orbax."""
    run, sharding = as_folder(folder), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    like = state_of(megabytes, lambda: jax.ShapeDtypeStruct(MATRIX, np.float32, sharding=sharding))

    def action() -> None:
        jax.block_until_ready(restore_state(run, find_step(run, 1, whole_state=True), like))

    return [seconds(action, checks) for _ in range(2)]


def main(megabytes: int = 600, rounds: int = 5, folder: str | None = None) -> None:
    """Prints the fastest of the rounds. The checkpoints are written under `folder`."""
    rng = np.random.default_rng(0)
    state = state_of(megabytes, lambda: jax.device_put(rng.random(MATRIX, np.float32)))
    times: dict[bool, list[list[tuple[float, float]]]] = {False: [], True: []}
    for checks in [False, True] * rounds:
        with tempfile.TemporaryDirectory(dir=folder) as run:
            times[checks].append([save(run, state, checks), *in_a_process(load_twice, run, megabytes, checks)])
    without, with_checks = (np.min(times[checks], axis=0) for checks in (False, True))
    for row, action in enumerate(("save", "first load", "second load")):
        for column, clock in enumerate(("wall", "CPU")):
            before, after = without[row, column], with_checks[row, column]
            print(f"{action}, {clock} seconds: {before:.2f} without, {after:.2f} with ({after / before - 1:+.1%})")


if __name__ == "__main__":
    tyro.cli(main)
