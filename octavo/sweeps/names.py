"""Names of trial folders. A name depends on the trial's own values alone, so adding trials renames none."""

import dataclasses
import hashlib
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lm_core.settings import Settings

LONGEST_LABEL = 32
LONGEST_NAME = 160


def trial_name(labels: Mapping[str, str], seed: int) -> str:
    """Such as `hidden_dim=100,learning_rate=0.01,seed=0`. It always has the seed, so seeds can be added."""
    short = short_keys(labels)
    parts = sorted(f"{label(short[key])}={value}" for key, value in labels.items() if key != "seed")
    name = ",".join(parts)
    if len(name) > LONGEST_NAME:
        name = f"{name[:LONGEST_NAME]}-{short_hash(name)}"
    return f"{name},seed={seed}".removeprefix(",")


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """The last part of each dotted name, where that is not ambiguous."""
    last = {key: key.rpartition(".")[2] for key in keys}
    taken = list(last.values())
    return {key: part if taken.count(part) == 1 else key for key, part in last.items()}


def label(value: Any) -> str:
    """Text that is safe in any file system, bucket or shell. If it had to be changed, a hash keeps it unique."""
    text = _to_text(value)
    if re.fullmatch(rf"[A-Za-z0-9_-][A-Za-z0-9._-]{{,{LONGEST_LABEL - 1}}}", text):
        return text
    readable = type(value).__name__ if isinstance(value, Settings) else text.rstrip("/").rpartition("/")[2]
    safe = re.sub(r"[^A-Za-z0-9._-]+", "_", readable).strip("._")[:LONGEST_LABEL]
    return f"{safe}-{short_hash(text)}".removeprefix("-")


def _to_text(value: Any) -> str:
    if isinstance(value, Settings):
        # Only what differs from the defaults, so that a new field does not rename old trials.
        changed = [
            f"{field.name}={_to_text(getattr(value, field.name))}"
            for field in dataclasses.fields(value)
            if getattr(value, field.name)
            != (field.default_factory() if callable(field.default_factory) else field.default)
        ]
        return type(value).__name__ + (f"({','.join(changed)})" if changed else "")
    if isinstance(value, list | tuple):
        return "_".join(map(_to_text, value)) or "empty"
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return repr(float(value)).removesuffix(".0").replace("e+", "e")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
