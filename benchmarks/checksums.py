"""What checksums add to saving and loading a checkpoint. The files are in the page cache, where loading is fastest."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable

import jax
import numpy as np
import tyro

from lm_core.optimizer import TrainState
from lm_core.runs import checksums
from lm_core.runs.checkpoints import Checkpoints, Progress, find_step, restore_state
from lm_core.storage.files import as_folder


def seconds(action: Callable[[], object]) -> np.ndarray:
    """By the clock, and of all cores."""
    checksums._read_checksum.cache_clear()
    started = np.array([time.perf_counter(), time.process_time()])
    action()
    return np.array([time.perf_counter(), time.process_time()]) - started


def one_round(state: TrainState, parent: str | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The seconds of the checksums alone, and of the whole. A save computes them while it waits for the disk."""
    with tempfile.TemporaryDirectory(dir=parent) as name:
        run = as_folder(name)
        with contextlib.closing(Checkpoints(run, 0)) as checkpoints:

            def save() -> None:
                checkpoints.save(state, Progress(), {}, is_kept=True, before_receipt=lambda: None)
                checkpoints.wait()

            checkpoints.prepare()
            checkpoints.wait()
            saving = seconds(save)
        loading = seconds(lambda: jax.block_until_ready(restore_state(run, find_step(run, 1, whole_state=True), state)))
        checking = seconds(lambda: find_step(run, 1, whole_state=True))
        return {"save": (checking, saving), "load": (checking, loading)}


def main(megabytes: int = 600, rounds: int = 5, folder: str | None = None) -> None:
    """Prints medians. The checkpoints are written under `folder`."""
    rng = np.random.default_rng(0)
    trees = [{f"w{i}": rng.random((1000, 2000), np.float32) for i in range(megabytes // 24)} for _ in range(3)]
    state = jax.device_put(TrainState(np.int32(1), {"params": trees[0]}, trees[1:]))  # type: ignore[arg-type]
    results = [one_round(state, folder) for _ in range(rounds)]
    for action in ("save", "load"):
        for index, clock in enumerate(("wall", "CPU")):
            part, whole = (statistics.median(result[action][i][index] for result in results) for i in (0, 1))
            print(f"{action}: checksums take {part:.3f} of {whole:.2f} {clock} seconds, or {part / whole:.1%}")


if __name__ == "__main__":
    tyro.cli(main)
