"""Speed and memory against the size of the expert cache: `python -m benchmarks.offload`.

The peer is transformers with accelerate's disk offload, allowed 1.3 times the bytes of the active parameters.
"""

import functools
import os
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import tyro

import octavo
from benchmarks.checkpoints import active_bytes, checkpoint, fill_page_cache
from benchmarks.decode import time_transformers
from benchmarks.harness import print_ratio, race


def time_octavo(folder: Path, tokens: int, size: int | None, cold: bool = False, cap: int | None = None) -> float:
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    model: Any = octavo.load(folder, expert_cache=size)
    if cold and size:
        forget_released_experts(model.offloaded.experts.store)
    else:
        fill_page_cache(folder)
    model.sample(max_tokens=8, seed=1)
    speed = model.sample(max_tokens=tokens).tokens_per_second
    if size:
        print(f"  {model.offloaded.report()}, prefetching: {model.offloaded.trial.should_prefetch}")
    return speed


def forget_released_experts(store: Any) -> None:
    """Drops them from the page cache too, as a machine with no memory to spare would."""
    release, files = store.release, {path: os.open(path, os.O_RDONLY) for path in store.files}

    def release_and_forget(layer: int, expert: int) -> None:
        release(layer, expert)
        for tensor in store.layers[layer][expert]:
            os.posix_fadvise(files[tensor.file], tensor.offset, tensor.nbytes, os.POSIX_FADV_DONTNEED)

    store.release = release_and_forget
    for file in files.values():
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def time_accelerate(folder: Path, tokens: int, memory: int) -> float:
    with tempfile.TemporaryDirectory() as spill:
        options = {"device_map": "auto", "max_memory": {"cpu": memory}, "offload_folder": spill}
        return time_transformers(folder, tokens, repeats=1, experts_implementation="eager", **options)


def main(
    shape: Literal["M", "L", "G"] = "G",
    sizes: tuple[int, ...] = (1, 2, 4, 8),
    tokens: int = 64,
    rounds: int = 3,
    peer: bool = True,
    cold: bool = False,
    cap_megabytes: int | None = None,
) -> None:
    """Times decoding in bfloat16 with an expert cache.

    Args:
        shape: See benchmarks/shapes.py.
        sizes: Experts per layer to keep. 0 loads the whole model.
        tokens: New tokens in a sample.
        rounds: Times that each contender runs.
        peer: Whether to time accelerate.
        cold: Read every miss from the disk, and not from the system's page cache.
        cap_megabytes: Limits the memory that Octavo may allocate (RLIMIT_DATA). Mapped files do not count towards it.
    """
    folder, active = checkpoint(shape, "bfloat16"), active_bytes(shape, "bfloat16")
    cap = cap_megabytes and cap_megabytes * 10**6
    contenders: dict[str, Callable[[], float]] = {
        f"octavo, cache {size}": functools.partial(time_octavo, folder, tokens, size or None, cold, cap)
        for size in sizes
    }
    contenders["tiny model"] = functools.partial(time_octavo, checkpoint("S", "bfloat16"), tokens, 2)
    if peer:
        contenders["accelerate"] = functools.partial(time_accelerate, folder, tokens // 2, int(1.3 * active))
    results = race(contenders, rounds, "tokens/s")
    for name in (f"octavo, cache {size}" for size in sizes):
        above = results[name].peak_megabytes - results["tiny model"].peak_megabytes
        print(f"{name}: {above:,.0f} MB above the tiny model, {above * 1e6 / active:.2f}x the active parameters")
        if peer:
            print_ratio(results, name, "accelerate")


if __name__ == "__main__":
    tyro.cli(main)
