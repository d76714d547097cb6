"""The Python API in one process, as a notebook calls it: each function on a small and a large input, twice."""

import functools
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import tyro

import octavo
from benchmarks.harness import caches
from benchmarks.train import logged_speed
from benchmarks.wide import write_source_code


def calls(model: octavo.Model, folder: Path) -> dict[str, Callable[[], object]]:
    small, large = (write_source_code(folder, megabytes) for megabytes in (0.1, 1))
    return {
        "load": functools.partial(octavo.load, folder / "run"),
        "evaluate, 0.1 MB": functools.partial(octavo.evaluate, model, data=small),
        "evaluate, 1 MB": functools.partial(octavo.evaluate, model, data=large),
        "routing_report, 0.1 MB": functools.partial(octavo.routing_report, model, {"code": small}),
        "routing_report, 1 MB": functools.partial(octavo.routing_report, model, {"code": large}),
        "sample, 1 of 100 tokens": functools.partial(model.sample, max_tokens=100),
        "sample, 1,000 of 100 tokens": functools.partial(model.sample, num_samples=1000, max_tokens=100),
        "neighbours": functools.partial(octavo.neighbours, model, "a"),
        "export": lambda: octavo.export(model, tempfile.mkdtemp(dir=folder)),
        "dry_run, Mixtral 8x7B": functools.partial(octavo.dry_run, "mixtral_8x7b"),
    }


def main(speed_up: bool = True) -> None:
    """Starts with empty caches.

    Args:
        speed_up: Call `octavo.speed_up` first.
    """
    with caches(empty=True), tempfile.TemporaryDirectory() as folder:
        if speed_up:
            octavo.speed_up()
        model = octavo.train(octavo.load_config("moe", {"steps": 100}), f"{folder}/run")
        print(f"{'train':<32}{logged_speed(f'{folder}/run'):,.0f} tokens/s", flush=True)
        for name, call in calls(model, Path(folder)).items():
            first, again = timeit.repeat(call, number=1, repeat=2)
            print(f"{name:<32}{first:.2f} s, then {again:.2f} s", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
