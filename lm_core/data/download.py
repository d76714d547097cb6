"""Corpora given by URL."""

import hashlib
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from lm_core.errors import UserError
from lm_core.storage.cache import build_once
from lm_core.storage.paths import cache_folder


def is_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def download(url: str) -> Path:
    """The cached copy of `url`, checked against the hash in its `#sha256=` fragment if it has one."""
    parts = urlsplit(url)
    address, name = parts._replace(fragment="").geturl(), Path(parts.path).name or "download"

    def fetch(folder: Path) -> None:
        import pooch  # Slow to import, and few runs need it.

        try:
            pooch.retrieve(address, parse_qs(parts.fragment).get("sha256", [None])[0], fname=name, path=folder)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Could not download {address}: {error}\nFetch the file another way and pass --config.data.path=FILE."
            ) from error

    return build_once(cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:16], fetch) / name
