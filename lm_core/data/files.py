"""A file of input, and a hash of what files hold."""

import hashlib
import os
import time
from typing import NamedTuple

from lm_core.data.builtin import BUILTIN
from lm_core.data.config import DataConfig
from lm_core.errors import UserError, require
from lm_core.storage.cache import hash_of, recall, remember
from lm_core.storage.meter import Meter

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}


class File(NamedTuple):
    """A file, and all that decides which text comes out of it."""

    path: str
    size: int
    format: str
    compression: str | None = None
    field: str = "text"
    encoding: str = "utf-8"
    is_list: bool = False
    separator: str | None = None
    quoting: str = "auto"

    @property
    def has_records(self) -> bool:
        return self.format in FORMATS.values()


def describe(path: str, config: DataConfig) -> File:
    size = os.path.getsize(path)
    require(os.path.isfile(path), f"{path} is a pipe or a device, and a corpus is read twice. Save it to a file.")
    if path.lower().endswith(".zip"):
        return File(path, size, "text", "brown")
    compression = COMPRESSIONS.get(os.path.splitext(path.lower())[1])
    format_ = config.format if config.force_format else FORMATS.get(extension(path), config.format)
    dialect = ("", "csv") if config.revision == 1 else (config.separator, config.quoting)
    return File(path, size, format_, compression, config.field, config.encoding, config.format == "list", *dialect)


def extension(path: str) -> str:
    """In lower case, and before any that names a compression."""
    stem, last = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if last in COMPRESSIONS else last


def unreadable(path: str, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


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
    if isinstance(remembered := recall("hashes", [before, files]), str):
        return remembered
    meter.start("Hashing", sum(file.size for file in files))
    result = hash_of([file._replace(path=_file_hash(file, meter)) for file in files])
    # A second write within one tick of the file system's clock would keep the stamp. Some clocks tick every 2 s.
    is_settled = all(started - changed > (5e7 if changed % 10**9 else 2e9) for changed, *_ in before)
    if is_settled and len(before) == len(files) and stamps(files) == before:
        remember("hashes", [before, files], result)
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
