"""A file as bytes, blocks of text or lines, and errors that name the place in it."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import IO, Any

from lm_core.data.brown import read_brown
from lm_core.data.files import File, unreadable
from lm_core.errors import UserError
from lm_core.storage.meter import Meter

RECORD_LIMIT = 50_000_000
"""Characters in a line or a record. War and Peace has 3 million. Running text has no limit."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_CHOOSE_ENCODING = "Name the file's encoding, such as cp1252 or utf-16, with --encoding or data.encoding."
_NOT_TEXT = "If it is no text file, such as .xz, .tar, .xlsx or .pdf, unpack it, export it or leave it out."


def blocks(file: File, meter: Meter, size: int) -> Iterator[tuple[int, str, bool]]:
    """Each block's first line, its text, and whether it is the last."""
    with _open_text(file, meter) as stream:
        line, text = 1, stream.read(size).removeprefix("\ufeff")
        while text:
            _require_decoded(text, file, line)
            following = stream.read(size)
            yield line, text, not following
            line, text = line + text.count("\n"), following


def lines(file: File, meter: Meter) -> Iterator[tuple[int, str]]:
    with _open_text(file, meter) as stream:
        for line, text in enumerate(iter(functools.partial(stream.readline, RECORD_LIMIT + 1), ""), 1):
            _require_decoded(text, file, line)
            if len(text) > RECORD_LIMIT and not text.endswith("\n"):
                raise too_long(file, line)
            yield line, text.removeprefix("\ufeff")


class _MeteredFile(io.FileIO):
    meter: Meter

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self.meter.advance(size)
        return size


@contextlib.contextmanager
def open_bytes(file: File, meter: Meter) -> Iterator[IO[bytes]]:
    try:
        with _MeteredFile(file.path) as raw, io.BufferedReader(raw, 1 << 16) as stream:
            raw.meter = meter
            yield stream
    except OSError as error:
        if error.errno:
            raise unreadable(file.path, error) from error
        raise UserError(f"{file.path} is damaged, or not what its extension says: {error}. Fetch it again.") from error


@contextlib.contextmanager
def _open_text(file: File, meter: Meter) -> Iterator[IO[str]]:
    """Line ends become \\n, and bytes that cannot be decoded become surrogates, so that their line can be named."""
    with open_bytes(file, meter) as stream:
        if file.compression == "brown":
            stream = io.BytesIO(read_brown(stream, file.path).encode())
        elif file.compression:
            import pyarrow

            stream = pyarrow.CompressedInputStream(stream, file.compression)
        try:
            text = io.TextIOWrapper(stream, file.encoding, "surrogateescape")
        except LookupError as error:
            raise UserError(f"No encoding {file.encoding!r}. {_CHOOSE_ENCODING}") from error
        try:
            with text:
                yield text
        except UnicodeError as error:
            raise UserError(f"{file.path} is not {file.encoding}: {error}. {_CHOOSE_ENCODING}") from error


def _require_decoded(text: str, file: File, line: int) -> None:
    if match := surrogate_in(text):
        line += text.count("\n", 0, match.start())
        raise error_at(file, line, f"bytes that are not {file.encoding}. {_CHOOSE_ENCODING} {_NOT_TEXT}")
    if line == 1 and "\0" in text[:1000]:  # UTF-16 with no byte-order mark can pass for UTF-8.
        raise error_at(file, line, f"zero bytes, so it is not text in {file.encoding}. {_CHOOSE_ENCODING} {_NOT_TEXT}")


def surrogate_in(text: str) -> re.Match[str] | None:
    try:
        text.isascii() or text.encode()  # Much quicker than the search.
    except UnicodeEncodeError:
        return _SURROGATE.search(text)
    return None


def place(file: File, line: int) -> str:
    return f"{file.path}, {'row' if file.format == 'parquet' else 'line'} {line}"


def error_at(file: File, line: int, problem: str) -> UserError:
    return UserError(f"{place(file, line)}: {problem}")


def too_long(file: File, line: int) -> UserError:
    limit = f"a record of more than {RECORD_LIMIT:,} characters."
    return error_at(file, line, f"{limit} Split it up, or save it as running text (--format=text), which has no limit.")
