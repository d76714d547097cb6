"""`octavo prepare` on JSON Lines, against `tokenizers` encoding the same text; then a start on the result."""

import functools
import itertools
import json
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks.harness import caches, print_ratio, race, run_command
from lm_core.data.builtin import python_modules

DOCUMENT = 3000
"""Characters: about a web page."""


def write_corpus(path: Path, text: str, megabytes: int) -> int:
    """Numbered stretches of `text`, so that no two are equal. Returns the bytes of text."""
    size = 0
    with path.open("w", encoding="utf-8") as file:
        for number in itertools.count():
            start = number * DOCUMENT % (len(text) - DOCUMENT)
            document = f"{number} {text[start : start + DOCUMENT]}"
            file.write(json.dumps({"id": number, "text": document}, ensure_ascii=False) + "\n")
            if (size := size + len(document.encode())) >= megabytes * 1e6:
                break
    return size


def time_prepare(path: Path, size: int, flags: tuple[str, ...]) -> float:
    """The whole command: start-up, hashing, learning the vocabulary, splitting, encoding and writing."""
    return size / 1e6 / run_command("prepare", f"--input={path}", f"--out={path.with_suffix('')}", *flags)


def time_library(path: Path, method: str, documents: int) -> float:
    """Only the encoding, in batches of 1,000, with the tokenizer that `path` was prepared with."""
    import tokenizers

    encode = getattr(tokenizers.Tokenizer.from_file(str(path.with_suffix("") / "tokenizer.json")), method)
    with path.open("rb") as file:
        texts = [json.loads(line)["text"] for line in itertools.islice(file, documents)]
    started = time.perf_counter()
    for first in range(0, len(texts), 1000):
        encode(texts[first : first + 1000], add_special_tokens=False)
    seconds = time.perf_counter() - started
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
) -> None:
    """The text is Python's standard library, unless `texts` names files. Each size is prepared once."""
    text = "".join([path.read_text("utf-8-sig") for path in texts] or python_modules())
    flags = f"--tokenizer={tokenizer}", f"--vocab_size={vocab_size}"
    with tempfile.TemporaryDirectory() as folder, caches(empty=True):
        paths = {f"{size:,} MB": (Path(folder, f"{size}.jsonl"), size) for size in (1, *megabytes)}
        ours = {
            f"octavo, {name}": functools.partial(time_prepare, path, write_corpus(path, text, size), flags)
            for name, (path, size) in paths.items()
        }
        results = race(dict(ours), 1, "MB/s")
        largest, _ = [*paths.values()][-1]
        peers = {
            f"tokenizers, {method}": functools.partial(time_library, largest, method, baseline_documents)
            for method in ("encode_batch", "encode_batch_fast")
        }
        results |= race(dict(peers), rounds, "MB/s")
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
