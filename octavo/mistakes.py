"""An exception from a user's own code, told by its line instead of a traceback."""

import sys
import traceback
from pathlib import Path

from lm_core.settings import PACKAGES
from octavo.own_code import is_library_file

_OURS = tuple(Path(__file__).resolve().parents[1] / package for package in (*PACKAGES, "octavo"))
LONGEST_MESSAGE = 6
"""In lines. JAX appends pages of advice to some errors."""


def users_line(error: BaseException) -> str | None:
    """The innermost line of the user's own files that `error` came through."""
    if isinstance(error, SyntaxError) and _is_users(error.filename or ""):
        return _quote(str(error.filename), error.lineno, error.text)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    return _quote(frames[-1].filename, frames[-1].lineno, frames[-1].line) if frames else None


def octavos_line(error: BaseException) -> str:
    """The innermost line outside the libraries."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if _is_ours(frame.filename)), frames[-1])
    return _quote(frame.filename, frame.lineno, frame.line)


def summary(error: BaseException) -> str:
    message = str(error.msg if isinstance(error, SyntaxError) else error).strip()
    return "\n".join(f"{type(error).__name__}: {message}".removesuffix(": ").splitlines()[:LONGEST_MESSAGE])


def is_users_class(value: object) -> bool:
    module = sys.modules.get(value.__module__) if isinstance(value, type) else None
    return _is_users(getattr(module, "__file__", None) or "")


def _quote(file: str, number: int | None, text: str | None) -> str:
    return f"{file}, line {number or 1}:\n    {(text or '').strip()}".rstrip()


def _is_ours(file: str) -> bool:
    return any(Path(file).resolve().is_relative_to(package) for package in _OURS)


def _is_users(file: str) -> bool:
    return Path(file).is_file() and not is_library_file(file) and not _is_ours(file)
