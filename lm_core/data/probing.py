"""What a file is, where its name alone does not tell."""

import contextlib
import csv
import json
import re

from lm_core.data import naming
from lm_core.data.config import DataConfig
from lm_core.data.files import File, extension
from lm_core.data.readers import is_array_of_strings, lacks_field
from lm_core.data.streams import blocks, open_bytes
from lm_core.errors import UserError, require
from lm_core.storage.meter import QUIET

SMALL = 10_000
"""Bytes. So little text beside more of another kind is taken to describe it."""

_PROGRAM = re.compile(rb"^#!|^(use|using|my|namespace) .*;\s*$|[{}]\s*$|:-", re.MULTILINE)
_LFS_POINTER, _LFS_SIZES = b"version https://git-lfs", range(120, 150)


def kind_of(file: File) -> naming.Kind:
    kind = naming.kind_of(file.path)
    if kind == "code" and extension(file.path) in naming.LANGUAGES:
        return "data" if file.compression or not _PROGRAM.search(_head(file)) else "code"
    return kind


def is_binary(file: File) -> bool:
    """By its extension, or where that says nothing, by a zero byte near its start, as git decides."""
    ending = extension(file.path)
    if ending in naming.NOT_TEXT:
        return not file.path.endswith("brown.zip")
    is_known = ending == ".txt" or ending in naming.CODE or ending in naming.MARKUP or file.has_records
    if is_known or file.compression or "16" in file.encoding or "32" in file.encoding:
        return False
    return b"\0" in _head(file)[:1000]


def is_records(file: File) -> bool:
    """`data.format=jsonl` does not make records of a script."""
    ending = extension(file.path)
    return file.has_records and ending not in naming.CODE and ending not in naming.MARKUP


def is_metadata(file: File) -> bool:
    return is_records(file) and (lacks_field(file) or (file.size < SMALL and is_array_of_strings(file)))


def require_as_named(files: list[File], config: DataConfig) -> None:
    """Refuses what would be misread without an error: a stand-in for a file, or records taken for running text."""
    for file in files:
        require(
            file.size not in _LFS_SIZES or not _head(file).startswith(_LFS_POINTER),
            f"{file.path} is only a Git LFS pointer to the data. Fetch that with `git lfs pull`.",
        )
    largest = max((file for file in files if file.format == "text"), key=lambda file: file.size, default=None)
    if largest and not config.force_format and (format_ := _format_of_first_line(largest)):
        raise UserError(
            f"{largest.path} begins like records with the field {largest.field!r}, but its extension does not say so. "
            f"To read that field, pass --format={format_} or set data.format={format_}. To read it all as running "
            "text, pass --format=text or set data.force_format."
        )


def _format_of_first_line(file: File) -> str | None:
    with contextlib.suppress(UserError, ValueError, RecursionError, StopIteration, csv.Error):
        line = next(blocks(file, QUIET, 1 << 16))[1].partition("\n")[0]
        if line.startswith("{"):
            return "jsonl" if file.field in json.loads(line) else None
        rows = (next(csv.reader([line], delimiter=delimiter)) for delimiter in ",;\t")
        return "csv" if any(len(row) > 1 and file.field in row for row in rows) else None
    return None


def _head(file: File) -> bytes:
    with open_bytes(file, QUIET) as stream:
        return stream.read(4000)
