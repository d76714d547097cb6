"""`octavo export`"""

from dataclasses import dataclass, replace

from tyro.conf import Suppress

from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse
from octavo.exporting import destination, export, lossless_dtype


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Write a model as a folder that transformers loads: Mixtral, or Mistral if it is dense."""

    out: str
    """A new or empty folder."""
    seq_len: int | None = None
    """The context length to record, in place of the model's own."""
    expert_cache: Suppress[None] = None


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "export", arguments)
    out = destination(flags.out)  # Refused now, and not after a long load.
    lossless = replace(flags, dtype=flags.dtype or lossless_dtype(flags.model), kernel="cpu")
    model = lossless.load()
    export(replace(model, context_length=flags.seq_len or model.context_length), out)
    if flags.json:
        terminal.print_json({"out": str(out), "files": sorted(path.name for path in out.iterdir())})
    else:
        terminal.say(f"Wrote {out}")
