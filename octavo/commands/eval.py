"""`octavo eval`"""

from dataclasses import dataclass

import octavo
from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Score every token of a split or a file once. The loss is in nats a token."""

    split: tuple[str, ...] = ()
    """Any of train, validation and test; by default all that the corpus has."""
    data: str | None = None
    """A file to score, read in the run's format."""
    batch_size: int | None = None
    """Windows scored at once. It does not change the result."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "eval", arguments)
    model = flags.load()
    with terminal.progress_bar("Scoring") as on_progress:
        scores = octavo.evaluate(
            model, flags.split, data=flags.data, batch_size=flags.batch_size, on_progress=on_progress
        )
    if flags.json:
        terminal.print_json({name: score.to_json() for name, score in scores.items()})
        return
    terminal.print_table(
        ("split", "loss", "perplexity", "bits per byte", "tokens"),
        (
            (name, f"{score.loss:.4f}", f"{score.perplexity:.2f}", f"{score.bits_per_byte:.4f}", f"{score.tokens:,}")
            for name, score in scores.items()
        ),
    )
