"""The whole `makemore` command, from start-up to samples, against the same recipe as a PyTorch loop."""

import functools
import random
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks.harness import print_ratio, race, run_command

STEPS, CONTEXT = 200_000, 5


def time_octavo(names: Path, warm: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--config=makemore", f"--config.data.path={names}", f"--workdir={folder}"
        return STEPS / run_command("train", *flags, empty_caches=not warm)


def time_pytorch(names: Path) -> float:
    started = time.perf_counter()
    import torch

    words = names.read_text().split()
    ids = {letter: index for index, letter in enumerate(sorted({*"".join(words)}), start=1)}
    random.Random(42).shuffle(words)
    padded = ([0] * CONTEXT + [ids[letter] for letter in word] + [0] for word in words[: int(0.8 * len(words))])
    examples = torch.tensor([word[i : i + CONTEXT + 1] for word in padded for i in range(len(word) - CONTEXT)])
    contexts, targets, vocab = examples[:, :-1].contiguous(), examples[:, -1].contiguous(), len(ids) + 1

    shapes = (vocab, 10), (10 * CONTEXT, 10), (10,), (10, vocab), (vocab,)
    table, hidden, hidden_bias, head, head_bias = params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for step in range(STEPS):
        rows = torch.randint(len(targets), (32,))
        logits = torch.tanh(table[contexts[rows]].flatten(1) @ hidden + hidden_bias) @ head + head_bias
        loss = torch.nn.functional.cross_entropy(logits, targets[rows])
        loss.backward()
        for param in params:
            param.data -= (0.1 if step < STEPS // 2 else 0.01) * param.grad  # type: ignore[operator]
            param.grad = None
        loss.item()
    return STEPS / (time.perf_counter() - started)


def main(names: Path, rounds: int = 3) -> None:
    """Times both on makemore's names.txt."""
    contenders = {
        "octavo, empty caches": functools.partial(time_octavo, names, warm=False),
        "octavo, warm caches": functools.partial(time_octavo, names, warm=True),
        "pytorch": functools.partial(time_pytorch, names),
    }
    time_octavo(names, warm=True)  # Fills the caches.
    results = race(contenders, rounds, "steps/s")
    print_ratio(results, "octavo, empty caches", "pytorch")
    print_ratio(results, "octavo, warm caches", "pytorch")


if __name__ == "__main__":
    tyro.cli(main)
