"""Runs contenders in turn, each in a process of its own, and prints their medians and ratios."""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Result(NamedTuple):
    speeds: list[float]
    peak_megabytes: float

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


def race(contenders: dict[str, Callable[[], float]], rounds: int, unit: str) -> dict[str, Result]:
    """Each contender returns its speed. Taking turns spreads the machine's noise over all of them."""
    measured: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for round_ in range(rounds):
        for name, contender in contenders.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measured[name].append(process.submit(_with_peak_memory, contender).result())
            print(f"round {round_ + 1}: {name}: {measured[name][-1][0]:,.1f} {unit}", file=sys.stderr)
    results = {name: Result([s for s, _ in runs], max(peak for _, peak in runs)) for name, runs in measured.items()}
    for name, result in results.items():
        spread = f"({min(result.speeds):,.1f} to {max(result.speeds):,.1f})"
        print(f"{name:<40}{result.speed:>12,.1f} {unit} {spread:<26} peak {result.peak_megabytes:,.0f} MB")
    return results


def print_ratio(results: dict[str, Result], ours: str, peer_prefix: str) -> None:
    """Compares with the fastest contender whose name starts with `peer_prefix`."""
    peer = max((name for name in results if name.startswith(peer_prefix)), key=lambda name: results[name].speed)
    speed = results[ours].speed / results[peer].speed
    memory = results[ours].peak_megabytes / results[peer].peak_megabytes
    print(f"{ours} against {peer}: {speed:.2f}x the speed, {memory:.2f}x the memory")


def _with_peak_memory(contender: Callable[[], float]) -> tuple[float, float]:
    speed = contender()
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return speed, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
