"""Tables: CSV and TSV files as people and spreadsheets save them, and Parquet."""

import csv
import itertools
import re
from collections.abc import Iterator

from lm_core.data import streams
from lm_core.data.fields import NoField, no_field, texts_in
from lm_core.data.files import File
from lm_core.data.streams import error_at, lines, open_bytes, too_long
from lm_core.errors import UserError, require
from lm_core.storage.meter import QUIET, Meter

BATCH_BYTES = 1 << 20
HEADER_WITHIN = 20
"""Lines of a CSV file that are searched for its header."""

_SPACES_AFTER_QUOTE = re.compile(r'" +$')
_NEEDS_QUOTES = re.compile(r"[\t\n,;]|^\s|\s$|^$")
_JOINED_ROWS = (
    'a " joins lines that could each be a row. If they are rows, pass --quoting=none or set data.quoting=none. '
    "If they are one cell, set it to csv."
)

Records = Iterator[tuple[int, str | None]]
"""Each record's line or row, and its text."""


def read_csv(file: File, meter: Meter) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), streams.RECORD_LIMIT))
    texts = _trimmed_lines(file, meter)
    head = list(itertools.islice(texts, HEADER_WITHIN))
    if not "".join(head).strip():
        return
    skipped, delimiter, header, column = _find_header(head, file)
    is_quoted = file.quoting != "none"
    if file.quoting == "auto" and (delimiter == "\t" or (len(header) == 1 and ".tsv" in file.path.lower())):
        is_quoted = '"' in head[skipped - 1] or _quotes_its_cells(file, skipped, len(header))
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    body = itertools.chain(head[skipped:], texts)
    rows = csv.reader(body, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    remedy = 'Put a cell that holds a separator, a line break or a " in quotes, and double each " inside.'
    remedy += " If the file quotes no cell, pass --quoting=none." if is_quoted else " Then pass --quoting=csv."
    line = skipped + 1
    try:
        for row in rows:
            if row not in (header, ["```"]) and any(map(str.strip, row)):
                if len(row) <= column or any(map(str.strip, row[len(header) :])):
                    raise error_at(file, line, f"{len(row)} cells, where the header has {len(header)}. {remedy}")
                if file.quoting == "auto" and _joins_numbered_rows(row, delimiter):
                    raise error_at(file, line, _JOINED_ROWS)
                yield line, row[column].rstrip(" ")
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        broken = error_at(file, line, f"broken CSV ({error}). {remedy}")
        raise (too_long(file, line) if "field limit" in str(error) else broken) from None


def _joins_numbered_rows(row: list[str], delimiter: str) -> bool:
    """Whether a stray " has swallowed the rows that follow, as their numbers show."""
    if not row[0].isdecimal() or "\n" not in (text := delimiter.join(row)):
        return False
    return all(
        line.startswith(f"{number}{delimiter}") for number, line in enumerate(text.split("\n")[1:], int(row[0]) + 1)
    )


def _trimmed_lines(file: File, meter: Meter) -> Iterator[str]:
    return (_SPACES_AFTER_QUOTE.sub('"', text) for _, text in lines(file, meter))


def _quotes_its_cells(file: File, skipped: int, width: int) -> bool:
    """Many programs write tab-separated files without quoting. A file's first telling row shows which kind it is."""
    parsed, written = itertools.tee(itertools.islice(_trimmed_lines(file, QUIET), skipped, None))
    rows = csv.reader(parsed, delimiter="\t", skipinitialspace=True, strict=True)
    done, joined_at, is_needed = 0, None, False
    try:
        for row in rows:
            texts, done = list(itertools.islice(written, rows.line_num - done)), rows.line_num
            raw = "".join(texts)
            if '"' not in raw:
                continue
            if marked := [cell for cell in row if '"' in cell]:
                return all('"' + cell.replace('"', '""') + '"' in raw for cell in marked)
            if len(texts) > 1 and all(text.count("\t") == width - 1 and text[0] != "\t" for text in texts):
                joined_at = joined_at or skipped + done - len(texts) + 1
            elif len(texts) > 1 or raw.count("\t") >= len(row) >= width:
                return True
            elif any(f'"{cell}"' in raw and not _NEEDS_QUOTES.search(cell) for cell in row) and not is_needed:
                return False
            else:
                is_needed = True
    except csv.Error:
        return False
    if joined_at:
        raise error_at(file, joined_at, _JOINED_ROWS)
    return True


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
    error = no_field(file, first + 1, max((rows[first] for rows in tables.values()), key=len))
    raise NoField(f"{error} If the file has no header, add one.")


def read_parquet(file: File, meter: Meter) -> Records:
    import pyarrow.parquet

    with open_bytes(file, meter) as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=BATCH_BYTES, pre_buffer=False)
            names = [name for name in table.schema_arrow.names if file.field.startswith(name)]
            if not any("string" in str(table.schema_arrow.field(name).type) for name in names):
                names = table.schema_arrow.names  # So that the error can offer the other columns.
            rows = itertools.count(1)
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                size = min(1024, BATCH_BYTES * group.num_rows // (group.total_byte_size + 1) + 1)
                for batch in table.iter_batches(size, [index], names, use_threads=False):
                    for record, row in zip(batch.to_pylist(), rows, strict=False):
                        yield from ((row, text) for text in texts_in(record, file, row))
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"Cannot read {file.path} as Parquet: {error} Fetch or write it again.") from error
