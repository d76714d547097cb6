"""`octavo routing`"""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import OmitArgPrefixes, Suppress, arg

from lm_core.data.config import parse_path
from lm_core.errors import require
from moe_lm.analysis import ReportOptions
from moe_lm.analysis.page import bits, percent
from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse
from octavo.commands.repeated import Repeated, joined
from octavo.loading import model_name
from octavo.routing import routing_report


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Report what each expert is used for, as one HTML page that works offline."""

    data: Annotated[Repeated, arg(metavar="NAME=PATH [NAME=PATH ...]")] = ()
    """Kinds of text to compare; by default the run's validation text. A path may end in settings for reading it:
    maths=gsm8k.jsonl,field=question. They are field, format, encoding, separator, quoting and include."""
    out: str | None = None
    """A folder for index.html, or an .html file. By default routing/, and with --json no page."""
    options: OmitArgPrefixes[ReportOptions] = field(default_factory=ReportOptions)
    expert_cache: Suppress[None] = None


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "routing", arguments)
    data = name_domains(joined(flags.data))
    out, model = flags.out or (None if flags.json else "routing"), flags.load()
    with terminal.progress_bar("Routing") as on_progress:
        report = routing_report(
            model, data, out=out, title=model_name(flags.model), on_progress=on_progress, **vars(flags.options)
        )
    if flags.json:
        terminal.print_json(report.figures)
        return
    has_topic = report.figures["domain_entropy_given_token"] > 0
    terminal.print_table(
        ("layer", "entropy", "syntax", "topic", "placebo", "repeats", "by chance"),
        (
            (
                str(layer["layer"]),
                bits(layer["entropy"]),
                bits(layer["information"]["token"]["excess"]),
                bits(layer["information"]["domain_given_token"]["excess"]) if has_topic else "n/a",
                bits(layer["information"]["domain_given_token"]["placebo"]) if has_topic else "n/a",
                percent(layer["repeats"]["first_choice"]["rate"]),
                percent(layer["repeats"]["first_choice"]["shuffled"]),
            )
            for layer in report.figures["layers"]
        ),
    )
    terminal.say(
        "All of the first expert. Syntax and topic are bits over a shuffled baseline; the placebo is topic by luck.\n"
        "Repeats are how often a token has the expert of the one before."
    )


def name_domains(entries: list[str]) -> dict[str, str]:
    """A path with no name is named after its file."""
    data = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        # A path may hold an = too, as in lang=en/a.txt or a URL's query, and a name may hold a /.
        has_name = "=" in _path_of(entry) and not _exists(entry) and ("/" not in name or _exists(path))
        if not has_name:
            name, path = Path(_path_of(entry)).stem, entry
        require(name and path, f"--data takes NAME=PATH, not {entry!r}.")
        require(name not in data, f"--data has two domains named {name!r}. Rename one, or join them with a glob.")
        data[name] = path
    return data


def _path_of(entry: str) -> str:
    return entry if os.path.exists(entry) else parse_path(entry)["path"]


def _exists(entry: str) -> bool:
    """What is not on this machine is taken on trust."""
    path = os.path.expanduser(_path_of(entry))
    return bool(os.path.exists(path) or glob.glob(path) or re.match(r"\w+://|builtin:", path))
