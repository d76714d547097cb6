"""Time to a fixed validation loss: a config as it stands, against the same Mixtral in transformers with AdamW.

The loss to reach is transformers' after the config's steps, at the best of several learning rates. Both sides follow
the config's schedule to its end, so Octavo gets the shortest run that reaches it. Times are of whole processes.

The config's betas, clipping and weight decay are tuned for its own optimizer, so AdamW tries its usual ones too.
"""

import functools
import itertools
import sys
import tempfile
import time

import jax
import numpy as np
import tyro

import octavo
from benchmarks import peer
from benchmarks.harness import in_a_process, print_ratio, race, run_training
from benchmarks.train import time_transformers
from octavo.config_files import override

LENGTHS = 48
"""Octavo tries this many lengths of run, evenly spaced up to the config's steps."""
USUAL_ADAMW = {"optimizer.beta1": 0.9, "optimizer.beta2": 0.95, "optimizer.weight_decay": 0.1, "optimizer.clip_norm": 1}
TUNINGS: dict[str, dict[str, float]] = {"usual betas": USUAL_ADAMW, "our betas": {}}


def train_octavo(config: octavo.Config, empty_caches: bool = False) -> tuple[float, float]:
    """Seconds, and the loss on the whole validation split."""
    with tempfile.TemporaryDirectory() as folder:
        return run_training(config, folder, empty_caches), octavo.evaluate(folder, "validation")["validation"].loss


def train_transformers(config: octavo.Config, setting: peer.Setting, rates: list[float]) -> tuple[float, float]:
    """As `train_octavo`, but with no validation, sample or checkpoint on the clock."""
    started = time.perf_counter()
    model = peer.mixtral(config, setting)
    list(peer.train(model, config, setting, rates))
    seconds = time.perf_counter() - started
    return seconds, peer.score(
        model, setting, peer.split_of(config, "validation"), config.data.seq_len, config.batch_size
    )


def runs_per_hour(train: functools.partial[tuple[float, float]]) -> float:
    seconds, loss = train()
    print(f"loss {loss:.4f} in {seconds:.1f} s", file=sys.stderr)
    return 3600 / seconds


def main(
    config: str = "moe", learning_rates: tuple[float, ...] = (1e-3, 2e-3, 4e-3), shortest: int = 19, rounds: int = 3
) -> None:
    """Times both to the same loss.

    Args:
        config: A file or a bundled name, with a plain Mixtral and one source of text.
        learning_rates: Those that transformers tries.
        shortest: The first run that Octavo tries, in 48ths of the config's steps.
        rounds: Times that each contender runs.
    """
    ours = octavo.load_config(config)
    brief = override(ours, {"steps": 31})
    setting = max(peer.cpu_settings(), key=lambda setting: in_a_process(time_transformers, brief, setting))
    peers, losses = {}, {}
    for rate, (tuning, changes) in itertools.product(learning_rates, TUNINGS.items()):
        name = f"{setting} at {rate}, {tuning}"
        schedule = override(ours.optimizer, {"learning_rate": rate}).rate_schedule(ours.steps)
        peers[name] = functools.partial(
            train_transformers, override(ours, changes), setting, jax.vmap(schedule)(np.arange(ours.steps)).tolist()
        )
        seconds, losses[name] = in_a_process(peers[name])
        print(f"{name}: {losses[name]:.4f} after {ours.steps} steps, {seconds:.1f} s", flush=True)
    best = min(losses, key=losses.__getitem__)

    for share in range(shortest, LENGTHS + 1):
        shorter = override(ours, {"steps": ours.steps * share // LENGTHS})
        _, loss = in_a_process(train_octavo, shorter)
        print(f"octavo: {loss:.4f} after {shorter.steps} steps", flush=True)
        if loss <= losses[best]:
            break
    else:
        sys.exit("Octavo does not reach that loss.")

    trainers = {
        "octavo, empty caches": functools.partial(train_octavo, shorter, empty_caches=True),
        "octavo, warm caches": functools.partial(train_octavo, shorter),
        best: peers[best],
    }
    results = race(
        {name: functools.partial(runs_per_hour, train) for name, train in trainers.items()}, rounds, "runs/hour"
    )
    print_ratio(results, "octavo, empty caches", "transformers")
    print_ratio(results, "octavo, warm caches", "transformers")


if __name__ == "__main__":
    tyro.cli(main)
