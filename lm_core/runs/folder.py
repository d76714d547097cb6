"""The run folder's record: `config.json`, the tokenizer and the logged metrics."""

import contextlib
import importlib.metadata
import json
from dataclasses import dataclass
from typing import Any

from etils import epath

from lm_core.config import Config
from lm_core.data.store import Corpus
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError, require
from lm_core.runs.code import Code
from lm_core.runs.lock import LOCK
from lm_core.storage.files import entries, make_durable, partial_name, write_whole

FORMAT_VERSION = 2
RECORD, METRICS = "config.json", "metrics.jsonl"
LIBRARIES = ("octavo", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers")
_NEEDED = {"config": dict, "corpus_fingerprint": str, "corpus_tokens": dict, "earlier": list}


@dataclass(frozen=True)
class Run:
    folder: epath.Path
    config: Config
    tokenizer: Tokenizer
    corpus_fingerprint: str


def is_run(folder: epath.Path) -> bool:
    """Many programs write a `config.json`, so its name is not enough."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return False
    return isinstance(record, dict) and {"format_version", "tokenizer_fingerprint"} <= record.keys()


def require_run_or_empty(folder: epath.Path) -> None:
    require(not folder.is_file(), f"{folder} is a file. Pass a folder as --workdir.")
    # The first two are all that a trainer writes before its record.
    ignored = {LOCK, partial_name(folder / RECORD).name, ".DS_Store", "lost+found"}
    names = [path.name for path in entries(folder) if path.name not in ignored]
    require(
        not names or is_run(folder),
        f"{folder} holds files that are not a run ({', '.join(names[:3])}). Pass a new or empty folder as --workdir.",
    )
    if names:
        read_record(folder)


def read_record(folder: epath.Path) -> dict[str, Any]:
    require(is_run(folder), f"{folder} is not a run folder: it has no {RECORD} that Octavo wrote.")
    record = json.loads((folder / RECORD).read_bytes())
    require(
        record["format_version"] in range(1, FORMAT_VERSION + 1),
        f"{folder} has run format {record['format_version']}, and this Octavo reads up to {FORMAT_VERSION}. "
        "Upgrade Octavo.",
    )
    missing = sorted(name for name, kind in _NEEDED.items() if not isinstance(record.get(name), kind))
    missing += ["code"] * bool(record.get("code") and "digests" not in record["code"])
    require(not missing, f"{folder / RECORD} has lost its {', '.join(missing)}. Put the original back.")
    return record


def read_run(folder: epath.Path) -> Run:
    record = read_record(folder)
    require((folder / "tokenizer.json").exists(), f"{folder} has lost its tokenizer.json. Put the original back.")
    tokenizer = Tokenizer.load(folder)
    require(
        tokenizer.fingerprint == record["tokenizer_fingerprint"],
        f"{folder / 'tokenizer.json'} is not the tokenizer that this run was trained with. Put the original back.",
    )
    try:
        config = Config.from_json(record["config"])
    except UserError as error:
        raise UserError(f"Cannot open {folder}, which was made by {made_by(record)}. {error}") from error
    return Run(folder, config, tokenizer, record["corpus_fingerprint"])


def made_by(record: dict[str, Any]) -> str:
    if record.get("code"):
        return f"code {Code.from_json(record['code'])}"
    return f"commit {record['git_commit']}{'-dirty' * record['git_dirty']}" if record["git_commit"] else "unknown code"


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    records = []
    for line in (folder / METRICS).read_bytes().split(b"\n") if (folder / METRICS).exists() else ():
        with contextlib.suppress(ValueError):  # A crash may cut a line short.
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def write_run(
    folder: epath.Path, config: Config, code: Code, corpus: Corpus, *, resumed_at: int, parent_step: int | None
) -> None:
    """Records a run that starts, or resumes after step `resumed_at`."""
    commit = code.commit or ""
    git = {"git_commit": commit.removesuffix("-dirty") or None, "git_dirty": commit.endswith("-dirty")}
    origin = {"config": config.to_json(), "code": code.to_json(), "libraries": _library_versions(), **git}
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **origin,
        "parameters": {"active": config.model.active_parameters, "total": config.model.total_parameters},
        "tokenizer_fingerprint": corpus.tokenizer.fingerprint,
        "corpus_fingerprint": corpus.fingerprint,
        "corpus_tokens": count_tokens(corpus),
        "parent_step": parent_step,
        "earlier": [],
    }
    if resumed_at:
        stored = read_record(folder)
        record |= {name: stored[name] for name in ("parent_step", "earlier")}
        if (before := {name: stored.get(name) for name in origin}) != origin:
            record["earlier"] = [*stored["earlier"], {"until_step": resumed_at, **before}]
    # The record comes first, so that the folder is a run from its first file on.
    write_whole(folder / RECORD, json.dumps(record, indent=2))
    if not resumed_at:
        corpus.tokenizer.save(folder)
        for path in entries(folder):
            if path.name.startswith("tokenizer"):
                make_durable(path)


def count_tokens(corpus: Corpus) -> dict[str, int]:
    """Tokens in each split, over all sources."""
    counts: dict[str, int] = {}
    for source in corpus.sources.values():
        for name, split in source.splits.items():
            counts[name] = counts.get(name, 0) + split.tokens
    return counts


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # A checkout need not be installed.
            versions[name] = importlib.metadata.version(name)
    return versions
