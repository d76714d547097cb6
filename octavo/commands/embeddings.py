"""`octavo embeddings`"""

from dataclasses import dataclass, replace
from typing import Annotated

from tyro.conf import arg

from lm_core.errors import require
from mlp_lm.embedding_plot import MAX_LABELS
from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse
from octavo.commands.repeated import Repeated, joined
from octavo.embeddings import neighbours, plot_embeddings
from octavo.model import model_name

MOST_LISTED = 4096
"""With --json and no --near, every token of a vocabulary up to this size is listed."""


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Plot the token embeddings, or list a token's nearest neighbours by cosine similarity."""

    out: str | None = None
    """A .png, .svg or .pdf file, or a folder. By default embeddings.png, and with --near or --json no plot."""
    near: Annotated[Repeated, arg(metavar="TOKEN [TOKEN ...]")] = ()
    """Tokens whose neighbours to list, and to mark in the plot."""
    count: int = 10
    """Neighbours of each token."""
    dims: tuple[int, int] | None = None
    """Two dimensions to plot, from 0. By default a table wider than two is projected on its principal components."""
    max_labels: int = MAX_LABELS
    """The most tokens that the plot names."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "embeddings", arguments)
    near, model = joined(flags.near), replace(flags, kernel="cpu").load()  # No kernel runs, so none needs checking.
    listed = near or range(model.tokenizer.vocab_size if flags.json else 0)
    require(near or len(listed) <= MOST_LISTED, f"{len(listed):,} tokens are too many to list. Name some with --near.")
    found = neighbours(model, listed, count=flags.count) if listed else {}
    if out := flags.out or (None if listed else "embeddings.png"):
        options = {name: getattr(flags, name) for name in ("dims", "count", "max_labels")}
        plot_embeddings(model, out, near=near, title=model_name(flags.model), **options)
    if flags.json:
        terminal.print_json({token: [other._asdict() for other in others] for token, others in found.items()})
        return
    for token, others in found.items():
        terminal.print_table((f"near {token}", "cosine"), ((n.token, f"{n.similarity:.3f}") for n in others))
