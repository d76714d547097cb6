"""Runs contenders in turn, each in a process of its own, and prints their medians and ratios."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import octavo

T = TypeVar("T")


class Result(NamedTuple):
    speeds: list[float]
    peak_megabytes: float

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


def resident_peak() -> float:
    """The most bytes that this process, or one that it started, has held."""
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak if sys.platform == "darwin" else peak * 1024


def race(
    contenders: Mapping[str, Callable[[], float]],
    rounds: int,
    unit: str,
    device_peak: Callable[[], float] | None = None,
    may_fail: Container[str] = (),
) -> dict[str, Result]:
    """Each contender returns its speed. Taking turns spreads the machine's noise over all of them."""
    measured: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for round_ in range(rounds):
        for name in list(measured):
            try:
                measured[name].append(in_a_process(_measure, contenders[name], device_peak))
                print(f"round {round_ + 1}: {name}: {measured[name][-1][0]:,.1f} {unit}", file=sys.stderr)
            except Exception as error:
                if name not in may_fail:
                    raise
                print(f"{name} failed, and is left out: {error!r}")
                del measured[name]
    results = {name: Result([s for s, _ in runs], max(p for _, p in runs) / 1e6) for name, runs in measured.items()}
    for name, result in results.items():
        spread = f"({min(result.speeds):,.1f} to {max(result.speeds):,.1f})"
        print(f"{name:<52}{result.speed:>12,.1f} {unit} {spread:<26} peak {result.peak_megabytes:,.0f} MB")
    return results


def print_ratio(results: dict[str, Result], ours: str, peer_prefix: str) -> None:
    """Compares with the fastest, and with the smallest, of the contenders whose name starts with `peer_prefix`."""
    peers = [name for name in results if name.startswith(peer_prefix)]
    fastest = max(peers, key=lambda name: results[name].speed)
    speed = results[ours].speed / results[fastest].speed
    memory = results[ours].peak_megabytes / min(results[name].peak_megabytes for name in peers)
    print(f"{ours}: {speed:.2f}x the speed of {fastest}, {memory:.2f}x the least memory")


def in_a_process(function: Callable[..., T], *arguments: Any) -> T:
    """Neither JAX nor PyTorch gives memory back, and a child process inherits its parent's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@contextlib.contextmanager
def caches(*, empty: bool) -> Iterator[None]:
    """The commands that run inside share new caches, or else use the user's."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        if empty:
            os.environ["OCTAVO_CACHE"] = folder
        yield


def run_command(*arguments: str, empty_caches: bool = False) -> float:
    """The seconds that `octavo ARGUMENTS` takes."""
    with caches(empty=empty_caches):
        started = time.perf_counter()
        finished = subprocess.run([sys.executable, "-m", "octavo", *arguments], capture_output=True, text=True)
        if finished.returncode:
            raise RuntimeError(finished.stderr)
        return time.perf_counter() - started


def run_training(config: octavo.Config, workdir: str, empty_caches: bool = False) -> float:
    """The seconds that `octavo train` takes."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "shape.py")
        file.write_text(f"import octavo\ndef get_config():\n    return octavo.Config.from_json({config.to_json()!r})\n")
        return run_command("train", f"--config={file}", f"--workdir={workdir}", empty_caches=empty_caches)


def _measure(contender: Callable[[], float], device_peak: Callable[[], float] | None) -> tuple[float, float]:
    """A peer is not charged for JAX and Octavo, which this process has imported before it starts."""
    before, speed = resident_peak(), contender()
    return speed, device_peak() if device_peak else resident_peak() - before * ("torch" in sys.modules)
