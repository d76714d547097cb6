"""`octavo prepare` on JSON Lines, against `tokenizers` encoding the same text; then a start on the result."""

import functools
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro

from benchmarks.harness import caches, print_ratio, race, run_command
from lm_core.data.builtin import python_modules

WORDS = 400
"""In a document: about a web page."""
QUOTING = 20
"""One document in this many repeats half of the one before, so that the search finds leaks to cut."""

Clock = Callable[[], float]


def cpu_seconds() -> float:
    """Of this process and those that it has waited for. Other work on the machine disturbs it less than the time."""
    return sum(os.times()[:4])


def write_corpus(path: Path, text: str, megabytes: int) -> int:
    """Documents of words drawn from `text`, since a text that repeats is refused. Returns the bytes of text."""
    words, rng = np.array(re.findall(r"\s*\S+", text), object), np.random.default_rng(0)
    size, document = 0, ""
    with path.open("w", encoding="utf-8") as file:
        for number in itertools.count():
            quoted = "" if number % QUOTING else document[: len(document) // 2]
            document = "".join(rng.choice(words, WORDS)) + quoted
            file.write(json.dumps({"id": number, "text": document}, ensure_ascii=False) + "\n")
            if (size := size + len(document.encode())) >= megabytes * 1e6:
                break
    return size


def time_prepare(path: Path, size: int, flags: tuple[str, ...], clock: Clock) -> float:
    """The whole command: start-up, hashing, learning the vocabulary, the search for leaks, encoding and writing."""
    started = clock()
    run_command("prepare", f"--input={path}", f"--out={path.with_suffix('')}", *flags)
    return size / 1e6 / (clock() - started)


def time_library(path: Path, method: str, documents: int, clock: Clock) -> float:
    """Only the encoding, in batches of 1,000, with the tokenizer that `path` was prepared with."""
    import tokenizers

    encode = getattr(tokenizers.Tokenizer.from_file(str(path.with_suffix("") / "tokenizer.json")), method)
    with path.open("rb") as file:
        texts = [json.loads(line)["text"] for line in itertools.islice(file, documents)]
    started = clock()
    for first in range(0, len(texts), 1000):
        encode(texts[first : first + 1000], add_special_tokens=False)
    seconds = clock() - started
    return sum(len(text.encode()) for text in texts) / 1e6 / seconds


def time_first_step(corpus: Path) -> float:
    with tempfile.TemporaryDirectory() as run:
        flags = "--config=mlp", "--config.steps=1", "--config.eval_tokens=256", f"--config.data.path={corpus}"
        return run_command("train", *flags, f"--workdir={run}")


def main(
    megabytes: tuple[int, ...] = (100, 1000),
    tokenizer: str = "bpe",
    vocab_size: int = 8192,
    texts: tuple[Path, ...] = (),
    baseline_documents: int = 10_000,
    rounds: int = 2,
    cpu_time: bool = False,
) -> None:
    """The words are those of Python's standard library, unless `texts` names files. Each size is prepared once."""
    text = "".join([path.read_text("utf-8-sig") for path in texts] or python_modules())
    clock, unit = (cpu_seconds, "MB per CPU second") if cpu_time else (time.perf_counter, "MB/s")
    flags = f"--tokenizer={tokenizer}", f"--vocab_size={vocab_size}"
    with tempfile.TemporaryDirectory() as folder, caches(empty=True):
        paths = {f"{size:,} MB": (Path(folder, f"{size}.jsonl"), size) for size in (1, *megabytes)}
        ours = {
            f"octavo, {name}": functools.partial(time_prepare, path, write_corpus(path, text, size), flags, clock)
            for name, (path, size) in paths.items()
        }
        results = race(dict(ours), 1, unit)
        largest, _ = [*paths.values()][-1]
        peers = {
            f"tokenizers, {method}": functools.partial(time_library, largest, method, baseline_documents, clock)
            for method in ("encode_batch", "encode_batch_fast")
        }
        results |= race(dict(peers), rounds, unit)
        for peer in peers:
            print_ratio({name: results[name] for name in (*ours, peer)}, [*ours][-1], peer)
        starts = {
            f"one step on {name}": functools.partial(time_first_step, path.with_suffix(""))
            for name, (path, _) in paths.items()
            if path == largest or path.stem == "1"
        }
        race(dict(starts), 3, "s")


if __name__ == "__main__":
    tyro.cli(main)
