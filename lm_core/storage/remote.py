"""Input that is elsewhere. Objects and URLs cannot be memory-mapped or read twice, so each host caches a copy."""

import hashlib
import os
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from lm_core.errors import UserError
from lm_core.storage.buckets import NO_ROOM, mirror
from lm_core.storage.cache import cached
from lm_core.storage.meter import Meter
from lm_core.storage.paths import is_bucket


def localise(path: str, meter: Meter) -> str:
    """A path on this machine."""
    if path.startswith(("http://", "https://")):
        return str(_download(path))
    return str(mirror(path, meter)) if is_bucket(path) else os.path.expanduser(path)


def _download(url: str) -> Path:
    """Checked against the hash in its `#sha256=` fragment, if it has one."""
    parts = urlsplit(url)
    address, name = parts._replace(fragment="").geturl(), Path(parts.path).name or "download"

    def fetch(folder: Path) -> None:
        import pooch  # Slow to import, and few runs need it.

        try:
            pooch.retrieve(address, parse_qs(parts.fragment).get("sha256", [None])[0], fname=name, path=folder)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            raise UserError(
                f"Could not download {address}: {error}\nFetch the file another way and pass --config.data.path=FILE."
            ) from error

    return cached("downloads", hashlib.sha256(url.encode()).hexdigest()[:16], fetch) / name
