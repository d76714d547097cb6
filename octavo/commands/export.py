"""`octavo export`"""

from dataclasses import dataclass, replace

from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse
from octavo.exporting import destination, export, lossless_dtype


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Write a model as a folder that transformers loads: Mixtral, or Mistral if it is dense."""

    out: str
    """A new or empty folder."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "export", arguments)
    out = destination(flags.out)  # Refused now, and not after a long load.
    export(replace(flags, dtype=flags.dtype or lossless_dtype(flags.model), kernel="cpu").load(), out)
    if flags.json:
        terminal.print_json({"out": str(out), "files": sorted(path.name for path in out.iterdir())})
    else:
        terminal.say(f"Wrote {out}")
