"""Google Cloud Storage: the one client, its errors, and whole folders of objects."""

import contextlib
import errno
import glob
import importlib.util
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec

from lm_core.errors import UserError, require
from lm_core.storage.cache import cached, hash_of
from lm_core.storage.meter import Meter

TRANSFERS = 8
UNFINISHED = "octavo-unfinished"
"""Marks a folder while it is uploaded."""
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_client(url: object) -> None:
    require(importlib.util.find_spec("gcsfs"), f"{url} needs gcsfs: pip install 'octavo[gcs]'.")
    # Other machines write there too, and gcsfs would remember a listing for ever.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


def client(url: object) -> fsspec.AbstractFileSystem:
    require_client(url)
    return fsspec.filesystem("gcs")


def is_client_error(error: Exception) -> bool:
    return isinstance(error, OSError) or type(error).__module__.startswith("gcsfs")


def mirror(url: str, meter: Meter) -> Path:
    """A copy in the cache of an object, a folder or a glob's matches. It is fetched again only when they change."""
    root = url.removeprefix("gs://").rstrip("/")
    with _reaching(url) as storage:
        objects = _find(storage, root)
        if not objects and glob.escape(root) != root:
            for name, details in storage.glob(root, detail=True).items():
                objects |= _find(storage, name) if details["type"] == "directory" else {name: details}
    parent = root if root not in objects else posixpath.dirname(root)
    while not all(name.startswith(f"{parent}/") for name in objects) and parent:
        parent = posixpath.dirname(parent)
    places = {name: name.removeprefix(parent).lstrip("/") for name in sorted(objects)}
    # Hidden files are no part of a corpus, and ".." would lead out of the copy.
    places = {name: place for name, place in places.items() if "/." not in f"/{place}"}
    require(places, f"Nothing is at {url}. Check the path.")

    def fetch(folder: Path) -> None:
        def fetch_one(name: str) -> int:
            (folder / places[name]).parent.mkdir(parents=True, exist_ok=True)
            with _reaching(url):
                storage.get_file(name, str(folder / places[name]))
            return int(objects[name]["size"])

        meter.start("Downloading", sum(int(objects[name]["size"]) for name in places))
        with ThreadPoolExecutor(TRANSFERS) as threads:
            for size in threads.map(fetch_one, places):
                meter.advance(size)

    versions = [(name, *map(objects[name].get, ("size", "generation", "crc32c", "md5Hash"))) for name in places]
    folder = cached("downloads", hash_of([root, versions]), fetch)
    return folder / places[root] if root in places else folder


def uploaded(url: str, last: str) -> bytes | None:
    """The file `last` of the folder that `upload` put at `url`, or None if `url` is free. Anything else is refused."""
    root = url.removeprefix("gs://").rstrip("/")
    with _reaching(url) as storage:
        require(storage.exists(root.partition("/")[0]), f"The bucket of {url} does not exist. Create it first.")
        objects = _find(storage, root)
        if f"{root}/{last}" in objects:
            return storage.cat_file(f"{root}/{last}")
        require(not objects or f"{root}/{UNFINISHED}" in objects, f"{url} holds other files. Choose another --out.")
        return None


def upload(folder: Path, url: str, last: str, meter: Meter) -> None:
    """A bucket cannot rename a folder, so a marker stands there until the file `last` has followed the others."""
    root = url.removeprefix("gs://").rstrip("/")
    with _reaching(url) as storage:
        storage.pipe_file(f"{root}/{UNFINISHED}", b"This upload did not finish. Run the same command again.\n")
        files = sorted(folder.iterdir(), key=lambda path: path.name == last)
        meter.start("Uploading", sum(path.stat().st_size for path in files))
        for path in files:
            storage.put_file(str(path), f"{root}/{path.name}")
            meter.advance(path.stat().st_size)
        with contextlib.suppress(FileNotFoundError):  # Another host that wrote the same folder removed it.
            storage.rm_file(f"{root}/{UNFINISHED}")


def _find(storage: fsspec.AbstractFileSystem, root: str) -> dict[str, dict[str, Any]]:
    try:
        found = storage.find(root, detail=True)
    except FileNotFoundError:
        return {}
    return {name: details for name, details in found.items() if details["type"] == "file" and not name.endswith("/")}


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[fsspec.AbstractFileSystem]:
    try:
        yield client(url)
    except Exception as error:
        if not is_client_error(error) or getattr(error, "errno", None) in NO_ROOM:  # A full disk is not the bucket.
            raise
        raise UserError(f"Cannot reach {url}: {error}. Check the path, and this machine's credentials.") from error
