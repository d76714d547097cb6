"""Paths as users give them, and where Octavo keeps what it can make again."""

import os
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]


def is_bucket(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("OCTAVO_CACHE") or platformdirs.user_cache_dir("octavo")).absolute() / name
