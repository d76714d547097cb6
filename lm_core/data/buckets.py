"""Corpora on Google Cloud Storage. Objects cannot be memory-mapped, so each host keeps a copy in its cache."""

import contextlib
import glob
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lm_core.data.meter import Meter
from lm_core.data.store import MANIFEST, UNFINISHED
from lm_core.errors import UserError, require
from lm_core.storage.cache import build_once, hash_of
from lm_core.storage.paths import cache_folder

TRANSFERS = 8


def mirror(url: str, meter: Meter) -> Path:
    """A local copy of an object, a folder or a glob's matches. It is fetched again only when they change."""
    with _storage(url) as storage:
        root = url.removeprefix("gs://").rstrip("/")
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
                storage.get_file(name, str(folder / places[name]))
                return int(objects[name]["size"])

            meter.start("Downloading", sum(int(objects[name]["size"]) for name in places))
            with _explained(url), ThreadPoolExecutor(TRANSFERS) as threads:
                for size in threads.map(fetch_one, places):
                    meter.advance(size)

        versions = [(name, *map(objects[name].get, ("size", "generation", "crc32c", "md5Hash"))) for name in places]
        folder = build_once(cache_folder("downloads") / hash_of([root, versions])[:32], fetch)
        return folder / places[root] if root in places else folder


def stored_manifest(url: str) -> bytes | None:
    """That of the corpus at `url`; None if one may be written there. Anything else is refused."""
    with _storage(url) as storage:
        root = url.removeprefix("gs://").rstrip("/")
        require(storage.exists(root.partition("/")[0]), f"The bucket of {url} does not exist. Create it first.")
        objects = _find(storage, root)
        if f"{root}/{MANIFEST}" in objects:
            return storage.cat_file(f"{root}/{MANIFEST}")
        require(not objects or f"{root}/{UNFINISHED}" in objects, f"{url} holds other files. Choose another --out.")
        return None


def upload(folder: Path, url: str, meter: Meter) -> None:
    """A bucket cannot rename a folder, so a marker stands there until the manifest, which goes last."""
    with _storage(url) as storage:
        root = url.removeprefix("gs://").rstrip("/")
        storage.pipe_file(f"{root}/{UNFINISHED}", b"This corpus is not whole. Run `octavo prepare` again.\n")
        files = sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST)
        meter.start("Uploading", sum(path.stat().st_size for path in files))
        for path in files:
            storage.put_file(str(path), f"{root}/{path.name}")
            meter.advance(path.stat().st_size)
        with contextlib.suppress(FileNotFoundError):  # Another host that wrote the same corpus removed it.
            storage.rm_file(f"{root}/{UNFINISHED}")


def _find(storage: Any, root: str) -> dict[str, dict[str, Any]]:
    try:
        found = storage.find(root, detail=True)
    except FileNotFoundError:
        return {}
    return {name: details for name, details in found.items() if details["type"] == "file" and not name.endswith("/")}


@contextlib.contextmanager
def _storage(url: str) -> Iterator[Any]:
    try:
        import gcsfs
    except ImportError as error:
        raise UserError(f"{url} needs gcsfs: pip install 'octavo[gcs]'.") from error
    with _explained(url):
        storage = gcsfs.GCSFileSystem()
        storage.invalidate_cache()
        yield storage


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    from gcsfs.retry import HttpError

    try:
        yield
    except (OSError, HttpError) as error:
        raise UserError(f"Cannot reach {url}: {error}. Check the path, and this machine's credentials.") from error
