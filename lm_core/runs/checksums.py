"""The size and the CRC-32C of a checkpoint's files.

Cloud Storage lists that checksum with every object, so in a bucket nothing is read twice. On a shared disk the hosts
share the reading.
"""

import contextlib
import functools
import json
import mmap
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import google_crc32c
import jax
import numpy as np
from etils import epath

from lm_core.backend import hosts
from lm_core.storage.files import filesystem, make_durable, write_whole
from lm_core.storage.paths import is_bucket

WINDOW = 2**24
"""Bytes of a file that a thread holds in memory at once."""
THREADS = 4

Listing = dict[str, dict[str, Any]]


def record_files(folder: epath.Path) -> dict[str, dict[str, int]]:
    """The receipt's "files" and "checksums", once the files are on the disk. Only the first host gets them.

    This runs beside training, where the hosts cannot talk. So the others leave their checksums in a file, and the
    first computes any that have not arrived.
    """
    files = _listing(folder)

    def share(host: int) -> dict[str, int]:
        return _checksums(folder, {name: files[name] for name in _share(files, host)})

    if not hosts.is_first():
        if not is_bucket(folder):
            with contextlib.suppress(OSError):
                write_whole(folder / f"checksums.{jax.process_index()}.json", json.dumps(share(jax.process_index())))
        return {}
    with ThreadPoolExecutor(1) as thread:  # Reading costs no time while the disk is still writing.
        mine = thread.submit(share, 0)
        for name in files:
            make_durable(folder / name)
    checksums = mine.result()
    for host in range(1, jax.process_count()):
        left = folder / f"checksums.{host}.json"
        theirs = json.loads(left.read_bytes()) if left.exists() else {}
        checksums |= theirs if theirs.keys() == set(_share(files, host)) else share(host)
        left.unlink(missing_ok=True)
    return {"files": {name: file["size"] for name, file in files.items()}, "checksums": checksums}


def find_damage(folder: epath.Path, receipt: dict[str, Any], prefix: str) -> str | None:
    """What has happened to this host's share of the files under `prefix`. Format 1 recorded only their sizes."""
    sizes = {name: size for name, size in receipt["files"].items() if name.startswith(prefix) and _matters(name)}
    found, expected = _listing(folder), receipt.get("checksums", {})
    for name, size in sizes.items():
        if name not in found:
            return f"{name} is missing"
        if found[name]["size"] != size:
            return f"{name} is {'cut short' if found[name]['size'] < size else 'too long'}"
    mine = {name: found[name] for name in _share({name: found[name] for name in sizes}, jax.process_index())}
    checksums = _checksums(folder, {name: file for name, file in mine.items() if name in expected})
    return next((f"{name} fails its checksum" for name in checksums if checksums[name] != expected[name]), None)


def _matters(name: str) -> bool:
    """Orbax marks a finished folder with a file, which copies often lose. The receipt does that job here."""
    return "/" in name and not name.endswith("commit_success.txt")


def _listing(folder: epath.Path) -> Listing:
    prefix, files = f"{folder}/".removeprefix("gs://"), filesystem(folder).find(str(folder), detail=True)
    return {name: file for path, file in files.items() if _matters(name := path.removeprefix(prefix))}


def _share(files: Listing, host: int) -> list[str]:
    return sorted(files, key=lambda name: (-files[name]["size"], name))[host :: jax.process_count()]


def _checksums(folder: epath.Path, files: Listing) -> dict[str, int]:
    def checksum(name: str) -> int:
        file = files[name]
        if file.get("crc32c"):
            return int.from_bytes(b64decode(file["crc32c"]))
        return _read_checksum(folder / name, file["size"], str(file))

    with ThreadPoolExecutor(THREADS) as threads:
        return dict(zip(files, threads.map(checksum, files), strict=True))


@functools.lru_cache(4096)
def _read_checksum(path: epath.Path, size: int, version: str) -> int:
    """`version` holds the file's times, so that one start reads an unchanged file once however often it asks."""
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, size, WINDOW):
            length = min(WINDOW, size - start)
            window = (
                file.read(length)
                if is_bucket(path)
                else mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)  # Twice as fast as a read.
            )
            checksum = google_crc32c.extend(checksum, np.frombuffer(window, np.uint8))
    return checksum
