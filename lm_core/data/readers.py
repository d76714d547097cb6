"""From a file to its text, a reader a format. None holds more than one record."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from lm_core.data.brown import read_brown
from lm_core.data.builtin import BUILTIN
from lm_core.data.files import File, unreadable
from lm_core.data.meter import Meter
from lm_core.errors import UserError, require, suggest

RECORD_LIMIT = 50_000_000
"""Characters in a line or a record. War and Peace has 3 million. Running text has no limit."""
BLOCK = 1 << 20
HEADER_WITHIN = 20
"""Lines of a CSV file that are searched for its header."""

_SURROGATE = re.compile("[\ud800-\udfff]")
JOINED_ROWS = (
    'a " joins lines that could each be a row. If they are rows, put its cell in quotes and double the " inside. '
    "If they are one cell, save the file with commas, or as JSON Lines."
)
_SPACES_AFTER_QUOTE = re.compile(r'" +$')


class Passage(NamedTuple):
    """A document, or a stretch of running text."""

    text: str
    file: File
    line: int
    is_last: bool = True
    """Whether its document ends here."""


def read(file: File, meter: Meter) -> Iterator[Passage]:
    """Blank documents are left out."""
    if file.format == "builtin":
        yield from (Passage(text, file, number) for number, text in enumerate(BUILTIN[file.path](), 1))
    elif file.format == "text":
        yield from _running_text(file, meter)
    else:
        for line, text in _RECORDS[file.format](file, meter):
            if text is None:
                continue
            if not isinstance(text, str):
                raise _at(file, line, f"{file.field!r} holds {type(text).__name__}, not text. {_CHOOSE_FIELD}")
            if len(text) > RECORD_LIMIT:
                raise _too_long(file, line)
            if file.is_list:
                text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\u200b", "").strip())
            if text and not text.isspace():
                yield Passage(text, file, line)


def _running_text(file: File, meter: Meter) -> Iterator[Passage]:
    with _open_text(file, meter) as stream:
        line, text = 1, stream.read(BLOCK).removeprefix("\ufeff")
        if len(text) < BLOCK - 1 and text.isspace():
            return
        while text:
            _require_decoded(text, file, line)
            following = stream.read(BLOCK)
            yield Passage(text, file, line, is_last=not following)
            line, text = line + text.count("\n"), following


def _lines(file: File, meter: Meter) -> Iterator[tuple[int, str]]:
    with _open_text(file, meter) as stream:
        for line, text in enumerate(iter(functools.partial(stream.readline, RECORD_LIMIT + 1), ""), 1):
            _require_decoded(text, file, line)
            if len(text) > RECORD_LIMIT and not text.endswith("\n"):
                raise _too_long(file, line)
            yield line, text.removeprefix("\ufeff")


def _json_lines(file: File, meter: Meter) -> Iterator[tuple[int, Any]]:
    remedy = (
        "JSON Lines has one whole object on each line: mend or delete this one. `jq -c '.[]'` converts an array. "
        "To read the file as plain text, pass --format=text or set data.force_format."
    )
    for line, text in _lines(file, meter):
        if not text or text.isspace():
            continue
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise _at(file, line, f"broken JSON ({reason}). {remedy}") from None
        if not isinstance(record, dict):
            raise _at(file, line, f"a {type(record).__name__}, not an object. {remedy}")
        if file.field not in record:
            raise _no_field(file, line, list(record))
        if isinstance(value := record[file.field], str) and _surrogate_in(value):
            raise _at(file, line, "an escape such as \\ud83d is half of a character. Mend or delete this line.")
        yield line, value


def _csv(file: File, meter: Meter) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    lines = (_SPACES_AFTER_QUOTE.sub('"', text) for _, text in _lines(file, meter))
    head = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(head).strip():
        return
    skipped, delimiter, header, column = _find_header(head, file)
    rows = csv.reader(itertools.chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    remedy = 'Put a cell that holds a separator, a line break or a " in quotes, and double each " inside.'
    line = skipped + 1
    try:
        for row in rows:
            if row not in (header, ["```"]) and any(map(str.strip, row)):
                if len(row) <= column or any(map(str.strip, row[len(header) :])):
                    raise _at(file, line, f"{len(row)} cells, where the header has {len(header)}. {remedy}")
                if ".tsv" in file.path.lower() and _is_several_rows(row):
                    raise _at(file, line, JOINED_ROWS)
                yield line, row[column].rstrip(" ")
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        is_long = "field limit" in str(error)
        raise (_too_long(file, line) if is_long else _at(file, line, f"broken CSV ({error}). {remedy}")) from None


def _is_several_rows(row: list[str]) -> bool:
    """Many programs write tab-separated files without quoting, so two stray quotes can pass for one long cell."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(row) - 1 and line[:1] != "\t" for line in lines)


def _find_header(head: list[str], file: File) -> tuple[int, str, list[str], int]:
    """The first row that names the field, below any titles. Returns its line, separator and cells, and the column."""
    tables = {
        delimiter: [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in head]
        for delimiter in ",;\t|"
    }
    for number, (delimiter, rows) in itertools.product(range(len(head)), tables.items()):
        names = [cell.strip() for cell in rows[number]]
        columns = [index for index, name in enumerate(names) if name == file.field]
        columns = columns or [index for index, name in enumerate(names) if name.lower() == file.field.lower()]
        # A row as full as this one is no title: it is the header, and this one is data.
        if columns and all(sum(map(bool, row)) < max(2, sum(map(bool, names))) for row in rows[:number]):
            require(len(columns) == 1, f"{file.path} has several columns named {file.field!r}. Rename all but one.")
            # Where there is one column, nothing separates.
            return number + 1, delimiter if len(names) > 1 else "\x1f", rows[number], columns[0]
    first = next(number for number, line in enumerate(head) if line.strip())
    error = _no_field(file, first + 1, max((rows[first] for rows in tables.values()), key=len))
    raise UserError(f"{error} If the file has no header, add one.")


def _parquet(file: File, meter: Meter) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    with _open_bytes(file, meter) as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False)
            if file.field not in table.schema_arrow.names:
                raise _no_field(file, 1, table.schema_arrow.names)
            rows = itertools.count(1)
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                size = min(1024, BLOCK * group.num_rows // (group.total_byte_size + 1) + 1)
                for batch in table.iter_batches(size, [index], [file.field], use_threads=False):
                    yield from ((next(rows), value) for value in batch.column(0).to_pylist())
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"Cannot read {file.path} as Parquet: {error} Fetch or write it again.") from error


_RECORDS = {"list": _lines, "jsonl": _json_lines, "csv": _csv, "parquet": _parquet}


class _MeteredFile(io.FileIO):
    meter: Meter

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self.meter.advance(size)
        return size


@contextlib.contextmanager
def _open_bytes(file: File, meter: Meter) -> Iterator[IO[bytes]]:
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
    with _open_bytes(file, meter) as stream:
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
    if match := _surrogate_in(text):
        line += text.count("\n", 0, match.start())
        raise _at(file, line, f"bytes that are not {file.encoding}. {_CHOOSE_ENCODING} {_NOT_TEXT}")
    if line == 1 and "\0" in text[:1000]:  # UTF-16 with no byte-order mark can pass for UTF-8.
        raise _at(file, line, f"zero bytes, so it is not text in {file.encoding}. {_CHOOSE_ENCODING} {_NOT_TEXT}")


def _surrogate_in(text: str) -> re.Match[str] | None:
    try:
        text.isascii() or text.encode()  # Much quicker than the search.
    except UnicodeEncodeError:
        return _SURROGATE.search(text)
    return None


_CHOOSE_FIELD = "Choose the field with --field or data.field."
_CHOOSE_ENCODING = "Name the file's encoding, such as cp1252 or utf-16, with --encoding or data.encoding."
_NOT_TEXT = "If it is no text file, such as .xz, .tar, .xlsx or .pdf, unpack it, export it or leave it out."


def place(file: File, line: int) -> str:
    return f"{file.path}, {'row' if file.format == 'parquet' else 'line'} {line}"


def _at(file: File, line: int, problem: str) -> UserError:
    return UserError(f"{place(file, line)}: {problem}")


def _no_field(file: File, line: int, fields: list[str]) -> UserError:
    known = [field.strip()[:40] for field in fields[:20]]
    return _at(file, line, f"no field {file.field!r}. {suggest(file.field, known)} {_CHOOSE_FIELD}")


def _too_long(file: File, line: int) -> UserError:
    limit = f"a record of more than {RECORD_LIMIT:,} characters."
    return _at(file, line, f"{limit} Split it up, or save it as running text (--format=text), which has no limit.")
