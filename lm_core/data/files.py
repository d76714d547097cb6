"""From a path, a glob or an address to the files that it means, and to a hash of what they hold."""

import contextlib
import glob
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lm_core.data.buckets import mirror
from lm_core.data.builtin import BUILTIN
from lm_core.data.config import DataConfig
from lm_core.data.download import download, is_url
from lm_core.data.meter import Meter
from lm_core.data.store import UNFINISHED, is_prepared, is_versioned
from lm_core.errors import UserError, require, suggest
from lm_core.storage.cache import hash_of
from lm_core.storage.paths import cache_folder, is_bucket

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
NOTES = ("readme", "license", "licence")
"""Beside files of records, files with these names describe the data and are no part of it."""


class File(NamedTuple):
    """A file, and all that decides which text comes out of it."""

    path: str
    size: int
    format: str
    compression: str | None = None
    field: str = "text"
    encoding: str = "utf-8"
    is_list: bool = False


def localise(path: str, meter: Meter) -> str:
    """A path on this machine: what is remote is fetched into the cache."""
    if is_url(path):
        return str(download(path))
    return str(mirror(path, meter)) if is_bucket(path) else os.path.expanduser(path)


def find_files(paths: list[str], config: DataConfig) -> list[File]:
    """In the order of `paths`, and within a folder or a glob by name."""
    files: dict[str, File] = {}
    try:
        for path in paths:
            files |= {os.path.abspath(file.path): file for file in _expand(path, config)}
    except OSError as error:
        raise unreadable(error.filename, error) from error
    return list(files.values())


def unreadable(path: str, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


def _expand(path: str, config: DataConfig) -> list[File]:
    if path.startswith("builtin:"):
        require(path in BUILTIN, f"No corpus {path!r}. {suggest(path, BUILTIN)}")
        return [File(path, 0, "builtin")]
    if os.path.isfile(path):
        return [_describe(path, config)]
    require(not is_prepared(path), f"{path} is a prepared corpus, and raw text is needed here. Pass its source files.")
    matches = [path] if os.path.exists(path) else _glob(path)
    require(matches, f"Cannot read {path}: no such file or folder. Check the path.")
    files = [_describe(name, config) for name in sorted({name for match in matches for name in _walk(match, set())})]
    if any(file.format in FORMATS.values() for file in files):
        files = [file for file in files if _is_data(file)]
    require(files, f"{path} holds no files to read. Check the path.")
    return files


def _is_data(file: File) -> bool:
    """Beside files of records, only other records and `.txt` files are. The rest are scripts and notes."""
    stem, *extensions = Path(file.path).name.lower().split(".")
    return stem not in NOTES and (file.format in FORMATS.values() or "txt" in extensions)


def _glob(pattern: str) -> list[str]:
    matches = glob.glob(pattern, recursive=True)
    prepared = set(filter(is_prepared, set(map(os.path.dirname, matches))))
    return [match for match in matches if os.path.dirname(match) not in prepared]


def _is_output(folder: str) -> bool:
    """A prepared corpus or a run. With `data.path=.`, a run lies inside its own data."""
    return is_prepared(folder) or is_versioned(os.path.join(folder, "config.json"))


def _walk(path: str, seen: set[str]) -> Iterator[str]:
    """Follows links, and passes over hidden files, prepared corpora and runs."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in seen and not _is_output(path):
        seen.add(real)
        names = sorted(os.listdir(path))
        require(UNFINISHED not in names, f"{path} is a corpus whose upload did not finish. Run `octavo prepare` again.")
        for name in names:
            if not name.startswith("."):
                yield from _walk(os.path.join(path, name), seen)


def _describe(path: str, config: DataConfig) -> File:
    size = os.path.getsize(path)
    require(os.path.isfile(path), f"{path} is a pipe or a device, and a corpus is read twice. Save it to a file.")
    stem, extension = os.path.splitext(path.lower())
    if extension == ".zip":
        return File(path, size, "text", "brown")
    compression = COMPRESSIONS.get(extension)
    if compression:
        extension = os.path.splitext(stem)[1]
    format_ = config.format if config.force_format else FORMATS.get(extension, config.format)
    return File(path, size, format_, compression, config.field, config.encoding, config.format == "list")


def stamps(files: list[File]) -> list[tuple[int, int, int, int]]:
    """What changes when a file does. A program can set the time of modification back, but not the time of change."""
    found = []
    for file in files:
        if file.format != "builtin":
            try:
                status = os.stat(file.path)
            except OSError as error:
                raise unreadable(file.path, error) from error
            found.append((status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino))
    return found


def content_hash(files: list[File], meter: Meter) -> str:
    """Of the files' bytes and how they are read, but not their names. It is remembered until a file changes."""
    started, before = time.time_ns(), stamps(files)
    memo = cache_folder("hashes") / hash_of([before, files])[:32]
    with contextlib.suppress(OSError):
        if len(remembered := memo.read_text()) == 64:
            return remembered
    meter.start("Hashing", sum(file.size for file in files))
    result = hash_of([file._replace(path=_file_hash(file, meter)) for file in files])
    # A second write within one tick of the file system's clock would keep the stamp. Some clocks tick every 2 s.
    is_settled = all(started - changed > (5e7 if changed % 10**9 else 2e9) for changed, *_ in before)
    if is_settled and len(before) == len(files) and stamps(files) == before:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(result)
    return result


def _file_hash(file: File, meter: Meter) -> str:
    if file.format == "builtin":
        return hash_of(BUILTIN[file.path]())
    digest = hashlib.sha256()
    try:
        with open(file.path, "rb") as stream:
            while block := stream.read(min(file.size + 1, 1 << 22)):
                digest.update(block)
                meter.advance(len(block))
    except OSError as error:
        raise unreadable(file.path, error) from error
    return digest.hexdigest()
