"""The run folder's record: `config.json`, the tokenizer and the logged metrics."""

import dataclasses
import importlib.metadata
import json
import os
import subprocess
from dataclasses import dataclass
from typing import Any

from etils import epath

from lm_core.config import Config
from lm_core.data.store import Corpus
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import require

FORMAT_VERSION = 1
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers")
HARMLESS = ("log_every", "eval_every", "checkpoint_", "keep_every", "mesh.", "data.path", "model.remat", "model.kernel")
"""Settings that may change on a resume. The data is compared by its content, not by its path."""


@dataclass(frozen=True)
class Run:
    folder: epath.Path
    config: Config
    tokenizer: Tokenizer
    corpus_fingerprint: str


def as_folder(path: str | os.PathLike[str]) -> epath.Path:
    """Absolute, because Orbax's background threads need that."""
    return epath.Path(path).expanduser().resolve()


def write_whole(path: epath.Path, text: str) -> None:
    """Leaves the old file or the new one, whenever the process dies."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def read_run(folder: epath.Path) -> Run:
    require((folder / "config.json").exists(), f"{folder} is not a run folder: it has no config.json.")
    record = json.loads((folder / "config.json").read_bytes())
    tokenizer = Tokenizer.load(folder)
    require(
        tokenizer.fingerprint == record["tokenizer_fingerprint"],
        f"{folder / 'tokenizer.json'} is not the tokenizer that this run was trained with. Put the original back.",
    )
    return Run(folder, Config.from_json(record["config"]), tokenizer, record["corpus_fingerprint"])


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    # What follows the last newline is nothing, or a line that a crash cut short.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def start_run(folder: epath.Path, config: Config, corpus: Corpus) -> Config:
    """Records a new run, or checks that `config` continues the one in `folder`. Returns the resolved config."""
    stored = read_run(folder) if (folder / "config.json").exists() else None
    model = config.model
    if stored and model.dtype == "auto":
        model = dataclasses.replace(model, dtype=stored.config.model.dtype)
    data = config.data
    if os.path.exists(data.path):
        data = dataclasses.replace(data, path=os.path.abspath(data.path))
    config = dataclasses.replace(config, data=data, model=model.resolve(corpus.tokenizer.vocab_size, data.seq_len))
    if stored:
        before, after = _flatten(stored.config.to_json()), _flatten(config.to_json())
        changes = [
            f"  {name}: {before.get(name)!r} -> {after.get(name)!r}"
            for name in before | after
            if before.get(name) != after.get(name) and not name.startswith(HARMLESS)
        ]
        if stored.corpus_fingerprint != corpus.fingerprint:
            changes.append("  the data's content or its tokenizer")
        lines = [f"The run in {folder} has other settings:", *changes, "To start a new run, pass another --workdir."]
        require(not changes, "\n".join(lines))
    else:
        require(not folder.exists() or not any(folder.iterdir()), f"{folder} holds files that are not a run.")
        folder.mkdir(parents=True, exist_ok=True)
        corpus.tokenizer.save(folder)
    record = {
        "format_version": FORMAT_VERSION,
        "config": config.to_json(),
        "tokenizer_fingerprint": corpus.tokenizer.fingerprint,
        "corpus_fingerprint": corpus.fingerprint,
        "libraries": {name: importlib.metadata.version(name) for name in LIBRARIES},
        "git_commit": subprocess.getoutput("git rev-parse HEAD 2>/dev/null") or None,
    }
    write_whole(folder / "config.json", json.dumps(record, indent=2))
    return config


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
