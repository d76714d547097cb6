"""Output. Results go to standard output, and everything else to standard error. Users' text is never markup."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """A model or a corpus may hold escape codes, which a terminal would obey."""
    return text.translate(_CONTROL_CHARACTERS)


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # In a file or a pipe there is no width to fold to.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with how much is done and the total."""
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def show_logs() -> None:
    for package in ("lm_core", "mlp_lm", "moe_lm", "octavo"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_LogHandler()], False
        logger.setLevel(logging.INFO)
