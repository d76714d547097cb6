"""Finding the text in a record. `text.body` leads into an object, and `pages[]` takes each item of a list."""

import math
from collections.abc import Iterator
from typing import Any

from lm_core.data.files import File
from lm_core.data.streams import place
from lm_core.errors import UserError, suggest

_CHOOSE = "Choose the field with --field or data.field."


class NoField(UserError):
    """A record has no text under the field's name."""


def no_field(file: File, line: int, fields: list[str], problem: str | None = None) -> NoField:
    known = list(dict.fromkeys(field.strip()[:80] for field in fields if field != file.field))[:20]
    remedy = f"{suggest(file.field, known)} {_CHOOSE}" if known else "No other field holds text. Mend or delete it."
    return NoField(f"{place(file, line)}: {problem or f'no field {file.field!r}'}. {remedy}")


def texts_in(record: dict[str, Any], file: File, line: int) -> list[str | None]:
    if isinstance(text := record.get(file.field), str):
        return [text]
    try:
        values = list(_follow(record, file.field))
    except KeyError:
        raise no_field(file, line, list(_text_fields(record))) from None
    for value in values:
        if value is not None and not isinstance(value, str):
            inside = list(_text_fields(value, file.field))
            problem = f"{file.field!r} holds {type(value).__name__}, not text"
            raise no_field(file, line, inside or list(_text_fields(record)), problem)
    return values


def _follow(value: Any, path: str) -> Iterator[Any]:
    if isinstance(value, dict) and value and all(map(str.isdecimal, value)) and path.partition(".")[0] not in value:
        for item in value.values():  # pandas writes a column, or a table, as an object keyed by row number.
            yield from _follow(item, path)
    elif not path or value is None:
        yield None if isinstance(value, float) and math.isnan(value) else value  # pandas' empty cell.
    elif isinstance(value, list):
        for item in value:
            yield from _follow(item, path.removeprefix("[]").removeprefix("."))
    else:
        keys = value if isinstance(value, dict) else ()
        # A key may hold dots itself, so the longest that fits is meant.
        key = max((key for key in keys if f"{path}.".startswith((f"{key}.", f"{key}[]"))), key=len, default=None)
        if key is None:
            raise KeyError(path)
        yield from _follow(value[key], path.removeprefix(key).removeprefix("."))


def _text_fields(value: Any, path: str = "") -> Iterator[str]:
    """The fields that would work."""
    if isinstance(value, str) or (value is None and path):
        yield path
    elif isinstance(value, list) and value:
        yield from _text_fields(value[0], f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _text_fields(inner, f"{path}.{key}" if path else key)
