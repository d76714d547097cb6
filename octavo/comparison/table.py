"""The rows of a comparison, as a table for the terminal and as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from lm_core.errors import require, suggest
from octavo.comparison.rows import Row, Spread
from octavo.sweeps.names import short_keys

LEFT_OUT = ("diverged", "pruned", "unfinished", "repeat")
SHOWN_IF_ANY = ("/skipped", "/unknown_share")


def setting_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.settings))


def metric_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.metrics))


def readable_table(rows: Sequence[Row], more_metrics: Sequence[str] = ()) -> tuple[list[str], list[list[str]]]:
    """The header and the cells: losses, accuracies and time, and `more_metrics`."""
    known, settings = metric_names(rows), setting_names(rows)
    for name in more_metrics:
        require(name in known or not known, f"No finished run has the metric {name!r}. {suggest(name, known)}")
    losses = rows[0].ranked_by, rows[0].ranked_by.replace("validation", "test")
    usual = [name for name in known if name in losses or name.endswith("/accuracy")]
    usual += [name for row in rows for name, (mean, _) in row.metrics.items() if name.endswith(SHOWN_IF_ANY) and mean]
    metrics = list(dict.fromkeys([*usual, *more_metrics, "seconds"]))
    sizes = {"active": "active_parameters", "total": "total_parameters"}
    if all(row.active_parameters == row.total_parameters for row in rows):
        sizes = {"parameters": "total_parameters"}
    cells = [
        [
            *(str(row.settings.get(name, "")) for name in settings),
            *(f"{getattr(row, size):,}" for size in sizes.values()),
            _seeds(row),
            *(_mean_and_spread(row.metrics[name], name) if name in row.metrics else "" for name in metrics),
        ]
        for row in rows
    ]
    return [*short_keys(settings).values(), *sizes, "seeds", *metrics], cells


def _seeds(row: Row) -> str:
    others = ", ".join(f"{row.count(status)} {status}" for status in LEFT_OUT if row.count(status))
    return f"{len(row.seeds)} (+{others})" if others else str(len(row.seeds))


def _mean_and_spread(spread: Spread, name: str) -> str:
    is_count = spread.mean >= 1000 or name.endswith("/skipped")
    digits = 0 if is_count else 1 if name == "seconds" else 3 if name.endswith("accuracy") else 4
    return " ± ".join(f"{number:,.{digits}f}" for number in spread if number is not None)


def to_csv(rows: Sequence[Row]) -> str:
    """Every metric, unrounded, each followed by its standard deviation."""
    settings, metrics = setting_names(rows), metric_names(rows)
    header = [*settings, "active_parameters", "total_parameters", "seeds", *LEFT_OUT]
    lines: list[list[Any]] = [[*header, *(name + suffix for name in metrics for suffix in ("", "/std"))]]
    for row in rows:
        values = (row.settings.get(name, "") for name in settings)
        lines.append(
            [
                *(value if type(value) in (int, float) else str(value) for value in values),
                *(row.active_parameters, row.total_parameters, len(row.seeds), *map(row.count, LEFT_OUT)),
                *(number for name in metrics for number in row.metrics.get(name, (None, None))),
            ]
        )
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, line) for line in lines)
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
