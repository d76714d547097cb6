"""From a file to its documents, with one reader per format. None holds more than one record."""

import collections
import contextlib
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from lm_core.data import streams
from lm_core.data.builtin import BUILTIN
from lm_core.data.fields import NoField, texts_in
from lm_core.data.files import File
from lm_core.data.streams import blocks, error_at, lines, surrogate_in, too_long
from lm_core.data.tables import Records, read_csv, read_parquet
from lm_core.errors import UserError
from lm_core.storage.meter import QUIET, Meter

BLOCK = 1 << 20
END_MARKER = "<|endoftext|>"
SEPARATED = "separated"
"""The format of a passage from a text file with separators. Unlike running text, its document really ends."""

_MARKER_LINE = re.compile(rf"(^[ \t]*)?{re.escape(END_MARKER)}[ \t]*$", re.MULTILINE)
_ESCAPE = re.compile(r"\\([nrtfv0]|x[0-9a-fA-F]{2})")
_MARGIN = 256
"""Characters at the end of a block that wait for the next, since a separator may lie across the two."""
_BETWEEN_VALUES = re.compile(r"[\s\ufeff,\[\]]*")
_MEND_JSON = (
    "The file must hold objects, one after another or in an array: mend or delete this one. "
    "To read it as plain text, pass --format=text or set data.force_format."
)


class Passage(NamedTuple):
    """A document, or a stretch of running text."""

    text: str
    file: File
    line: int
    is_last: bool = True
    """Whether its document ends here."""


def read(file: File, meter: Meter, counts: collections.Counter[str] | None = None) -> Iterator[Passage]:
    """Blank documents are left out. `counts` gets the blank records, and the end markers that separate nothing."""
    if file.format == "builtin":
        yield from (Passage(text, file, number) for number, text in enumerate(BUILTIN[file.path](), 1))
    elif file.format == "text":
        for passage in _running_text(file, meter):
            if counts is not None and file.separator is None and (markers := passage.text.count(END_MARKER)):
                counts["markers"] += markers
            yield passage
    else:
        for line, text in _RECORDS[file.format](file, meter):
            if text and len(text) > streams.RECORD_LIMIT:
                raise too_long(file, line)
            if text and file.is_list:
                text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\u200b", "").strip())
            if text and not text.isspace():
                yield Passage(text, file, line)
            elif counts is not None and file.has_records:
                counts["blank"] += 1


def lacks_field(file: File) -> bool:
    try:
        next(read(file, QUIET), None)
    except UserError as error:
        return isinstance(error, NoField)
    return False


def is_array_of_strings(file: File) -> bool:
    with contextlib.suppress(UserError):
        return file.format == "jsonl" and isinstance(next(_json_values(file, QUIET), (0, None))[1], str)
    return False


def _running_text(file: File, meter: Meter) -> Iterator[Passage]:
    """One document, or several between separators, which take the line breaks beside them along."""
    literal = END_MARKER if file.separator is None else _unescaped(file.separator)
    separator = _MARKER_LINE if file.separator is None else re.compile(re.escape(literal))
    margin = _MARGIN + len(literal)
    text, start, line, is_begun = "", 0, 1, False

    def passage(stop: int, is_last: bool) -> Iterator[Passage]:
        piece = text[start:stop]
        if file.format == SEPARATED:
            piece = piece if is_begun else piece.lstrip("\n")
            piece = piece.rstrip("\n") if is_last else piece
        if is_begun or not is_last or piece.strip():
            yield Passage(piece, file, line, is_last)

    for _, block, is_final in blocks(file, meter, BLOCK):
        text += block
        settled = len(text) if is_final else len(text) - margin
        for match in separator.finditer(text, start) if literal and literal in text else ():
            if match.end() > settled:
                break
            file = file._replace(format=SEPARATED)
            yield from passage(match.start(), True)
            start, line, is_begun = match.end(), line + text.count("\n", start, match.end()), False
        if is_final:
            yield from passage(len(text), True)
        elif (stop := settled - margin) - start > BLOCK // 2:
            yield from passage(stop, False)
            start, line, is_begun = stop, line + text.count("\n", start, stop), True
        if start:  # One character stays, to tell whether the next begins a line.
            text, start = text[start - 1 :], 1


def _unescaped(separator: str) -> str:
    """Its line ends become what a file's become when it is read."""
    return re.sub("\r\n?", "\n", _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), separator))


def _json(file: File, meter: Meter) -> Records:
    for line, value in _json_values(file, meter):
        for text in texts_in(value, file, line) if isinstance(value, dict) else [value]:
            if text and surrogate_in(text):
                raise error_at(file, line, "an escape such as \\ud83d is half of a character. Mend or delete it.")
            yield line, text


def _json_values(file: File, meter: Meter) -> Iterator[tuple[int, Any]]:
    """The objects of JSON Lines or of an array, however they are indented, or the strings of one array."""
    decode = json.JSONDecoder().raw_decode
    text, line, opened, closed = "", 1, 0, 0
    for _, block, is_final in blocks(file, meter, BLOCK):
        text, start = text + block, 0
        while True:
            gap = _BETWEEN_VALUES.match(text, start)[0]  # type: ignore[index]
            start, line = start + len(gap), line + gap.count("\n")
            opened, closed = opened + gap.count("["), closed + gap.count("]")
            if start == len(text):
                break
            try:
                value, stop = decode(text, start)
            except json.JSONDecodeError as error:
                if is_final or text.find("\n", error.pos) >= 0:
                    problem = f"broken JSON ({error.msg.removesuffix(' at')} at {text[error.pos :][:20]!r})"
                    raise error_at(file, line, f"{problem}. {_MEND_JSON}") from None
                if len(text) - start > streams.RECORD_LIMIT:
                    raise too_long(file, line) from None
                break  # The rest of it is in the next block.
            except (ValueError, RecursionError) as error:
                raise error_at(file, line, f"broken JSON ({error}). {_MEND_JSON}") from None
            if not (isinstance(value, dict) or (isinstance(value, str | None) and (opened, closed) == (1, 0))):
                raise error_at(file, line, f"a {type(value).__name__}, not an object. {_MEND_JSON}")
            yield line, value
            start, line = stop, line + text.count("\n", start, stop)
        text = text[start:]
    if opened != closed:
        raise error_at(file, line, "broken JSON (a [ or ] has no partner). If the file was cut short, fetch it again.")


_RECORDS = {"list": lines, "jsonl": _json, "csv": read_csv, "parquet": read_parquet}
