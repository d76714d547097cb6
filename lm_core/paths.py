"""Where Octavo keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("OCTAVO_CACHE") or platformdirs.user_cache_dir("octavo")).absolute() / name
