"""`octavo embeddings`"""

from dataclasses import dataclass, field, replace
from typing import Annotated

from tyro.conf import OmitArgPrefixes, Suppress, arg

from lm_core.errors import require
from mlp_lm.embedding_plot import PlotOptions
from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse
from octavo.commands.repeated import Repeated, joined
from octavo.embeddings import neighbours, plot_embeddings
from octavo.loading import model_name

MAX_LISTED = 4096
"""With --json and no --near, every token of a vocabulary up to this size is listed."""


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Plot the token embeddings, or list a token's nearest neighbours by cosine similarity."""

    out: str | None = None
    """A .png, .svg or .pdf file, or a folder. By default embeddings.png, and with --near or --json no plot."""
    near: Annotated[Repeated, arg(metavar="TOKEN [TOKEN ...]")] = ()
    """Tokens whose neighbours to list, and to mark in the plot."""
    options: OmitArgPrefixes[PlotOptions] = field(default_factory=PlotOptions)
    seq_len: Suppress[None] = None
    expert_cache: Suppress[None] = None


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "embeddings", arguments)
    near, options = joined(flags.near), flags.options
    out = flags.out or (None if near or flags.json else "embeddings.png")
    require(
        out or options == PlotOptions(count=options.count),
        "--dims and --max_labels are for the plot, which --near and --json leave out. Pass --out to get it too.",
    )
    require(
        near or flags.json or options.count == PlotOptions.count,
        "--count is the number of neighbours to list. Pass --near too, or leave it out.",
    )
    model = replace(flags, kernel="cpu").load()  # No kernel runs, so none needs checking.
    listed = near or range(model.tokenizer.vocab_size if flags.json else 0)
    require(near or len(listed) <= MAX_LISTED, f"{len(listed):,} tokens are too many to list. Name some with --near.")
    found = neighbours(model, listed, count=options.count) if listed else {}
    if out:
        plot_embeddings(model, out, near=near, title=model_name(flags.model), **vars(options))
    if flags.json:
        terminal.print_json({token: [other._asdict() for other in others] for token, others in found.items()})
        return
    for token, others in found.items():
        terminal.print_table((f"near {token}", "cosine"), ((n.token, f"{n.similarity:.3f}") for n in others))
