"""`octavo eval`"""

import logging
from dataclasses import dataclass, field

from tyro.conf import OmitArgPrefixes

from lm_core.data.coverage import BITS_PER_LOST_BYTE, Lost, describe
from lm_core.errors import require
from lm_core.inference.accuracy import TaskScore
from lm_core.inference.scoring import Score
from lm_core.inference.tasks import read_tasks
from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse
from octavo.commands.repeated import Repeated, joined
from octavo.evaluation import EvalOptions, evaluate
from octavo.tasks import evaluate_tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Score every token of a split or a file once, or answer a task by likelihood. The loss is in nats per token."""

    split: Repeated = ()
    """Any of train, validation and test. Without --data or --task, by default all that the corpus has."""
    task: Repeated = ()
    """JSON Lines files of multiple choice or minimal pairs. A folder of them is one task."""
    skip_unknown: bool = False
    """Leave out, and count, task items with characters or words that the vocabulary lacks."""
    scoring: OmitArgPrefixes[EvalOptions] = field(default_factory=EvalOptions)


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "eval", arguments)
    splits, options = joined(flags.split), flags.scoring
    options.validate()  # This and the tasks come before the model, which may take long to load.
    tasks = read_tasks(joined(flags.task))
    require(tasks or not flags.skip_unknown, "--skip_unknown applies to tasks. Pass --task too, or leave it out.")
    require(
        not tasks or options.ngram is None, "An n-gram scores splits and files, not tasks. Leave out --ngram or --task."
    )
    model, losses = flags.load(), {}
    with terminal.progress_bar("Scoring") as on_progress:
        accuracies = evaluate_tasks(
            model, tasks, skip_unknown=flags.skip_unknown, batch_size=options.batch_size, on_progress=on_progress
        )
        if splits or options.data is not None or not tasks:
            losses = evaluate(model, splits, on_progress=on_progress, **vars(options))
    for name, score in losses.items():
        if score.lost_bytes:
            lost = describe(Lost(score.unknown_tokens, score.lost_bytes), score.tokens, score.bytes)
            log.warning("%s: %s Bits per byte charges %d bits for each of those.", name, lost, BITS_PER_LOST_BYTE)
    if flags.json:
        terminal.print_json({name: score.to_json() for name, score in (losses | accuracies).items()})
        return
    if losses:
        _print_losses(losses)
    if accuracies:
        _print_accuracies(accuracies)


def _print_losses(scores: dict[str, Score]) -> None:
    columns = 6 if any(score.unknown_tokens for score in scores.values()) else 5
    rows = [
        (
            name,
            f"{s.loss:.4f}",
            f"{s.perplexity:.2f}",
            f"{s.bits_per_byte:.4f}",
            f"{s.tokens:,}",
            f"{s.unknown_share:.2%}",
        )
        for name, s in scores.items()
    ]
    header = ("split", "loss", "perplexity", "bits per byte", "tokens", "unknown")
    terminal.print_table(header[:columns], (row[:columns] for row in rows))


def _print_accuracies(scores: dict[str, TaskScore]) -> None:
    terminal.print_table(
        ("task", "accuracy", "normalised", "chance", "items"),
        (
            (
                name,
                f"{score.accuracy:.3f} ± {score.standard_error:.3f}",
                f"{score.normalised_accuracy:.3f} ± {score.normalised_standard_error:.3f}",
                f"{score.chance:.3f}",
                f"{score.items:,}" + (f" (+{score.skipped:,} skipped)" if score.skipped else ""),
            )
            for name, score in scores.items()
        ),
    )
