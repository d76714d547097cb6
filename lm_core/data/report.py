"""Saying what went into a corpus and what did not. A source's report is JSON, and is kept in the manifest."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from lm_core.data.config import UNNAMED
from lm_core.data.coverage import describe_lost
from lm_core.data.leaks import GRAM
from lm_core.data.store import Corpus

log = logging.getLogger(__name__)

NAMED = 8
"""Files that a list names. The others are counted."""
ROUTINE = ("hidden", "empty", "runs or prepared corpora")
"""Reasons for leaving a file out that need no warning."""

Report = dict[str, Any]


def summary(sizes: dict[str, int], root: str | None) -> Report:
    """Of files and their sizes. The largest are named, from `root` if they share one."""
    largest = sorted(sizes, key=lambda path: -sizes[path])[:NAMED]
    names = [os.path.relpath(path, root) if root and ":" not in path[:8] else path for path in largest]
    return {"files": len(sizes), "bytes": sum(sizes.values()), "names": sorted(names)}


def listed(files: Report) -> str:
    more = files["files"] - len(files["names"])
    size = f" ({files['bytes']:,} bytes)" if files["bytes"] else ""
    return ", ".join(files["names"]) + (f" and {more:,} more" if more else "") + size


def say_all(corpus: Corpus) -> None:
    say(corpus.reports)
    for line in describe_lost(corpus):
        log.warning("%s", line)


def say(reports: Mapping[str, Report], *, leaks_only: bool = False) -> None:
    """Logs each source's report, or only what it says of leaks."""
    for name, report in reports.items():
        lines = [*([] if leaks_only else _files(report)), *_cuts(report)]
        for level, line in [*lines, *((logging.WARNING, line) for line in _flattering(report))]:
            log.log(level, "%s", line if name == UNNAMED else f"{name}: {line}")


def _files(report: Report) -> list[tuple[int, str]]:
    read = report.get("read", {})
    lines = [(logging.INFO, f"Read {listed(files)}.") for files in read.values()]
    if len(read) > 1:
        lines = [(logging.INFO, f"Read for the {split} split: {listed(files)}.") for split, files in read.items()]
    for reason, files in report.get("left_out", {}).items():
        lines.append((logging.INFO if reason in ROUTINE else logging.WARNING, f"Left out ({reason}): {listed(files)}."))
    if blank := report.get("blank"):
        lines.append((logging.INFO, f"Left out {blank:,} records whose text is blank or null."))
    if markers := report.get("markers"):
        remedy = "If they should, set data.separator='<|endoftext|>'."
        lines.append((logging.WARNING, f"{markers:,} <|endoftext|> markers inside lines end no document. {remedy}"))
    if copies := report.get("copies"):
        lines.append((logging.WARNING, f"Left out {copies:,} documents that are also in a held-out file."))
    return lines


def _cuts(report: Report) -> Iterator[tuple[int, str]]:
    leaks = report.get("leaks", {})
    if templates := [f"{percent(v['templates'])} of the {k} text" for k, v in leaks.items() if "templates" in v]:
        yield logging.INFO, f"Templates, which recur throughout the corpus, are scored: {' and '.join(templates)}."
    if shares := _shares(leaks):
        if not report["leaks_kept_by"]:
            yield logging.WARNING, f"Leaked: {shares} also occurs in the training split. It is cut, and not scored."
    elif "leaks" in report:
        yield logging.INFO, f"Leaked: 0% of the held-out text, in a search for passages of {GRAM} characters or more."


def _flattering(report: Report) -> Iterator[str]:
    if not report:
        yield (
            "This corpus has format 1, and was not searched for held-out text that also trains. "
            "A new run with data.revision=2 searches it."
        )
    if report.get("leaks_kept_by") and (shares := _shares(report["leaks"])):
        yield f"Leaked: {shares} also occurs in the training split, which flatters the score. {report['leaks_kept_by']}"
    if report.get("vocabulary_leaks"):
        yield "Leaked: the vocabulary. data.split=bengio counts words in the held-out splits too, as the paper does."


def _shares(leaks: Report) -> str:
    return " and ".join(
        f"{percent(leak['share'])} of the {split} text"
        + (f" ({leak['items'][0]:,} of {leak['items'][1]:,} {split} items)" if "items" in leak else "")
        for split, leak in leaks.items()
        if leak["bytes"]
    )


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
