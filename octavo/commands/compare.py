"""`octavo compare`"""

from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from lm_core.errors import require
from lm_core.inference.tasks import read_tasks
from octavo.commands import terminal
from octavo.commands.flags import parse
from octavo.commands.repeated import Repeated, joined
from octavo.comparison.files import output_files, save_comparison
from octavo.comparison.rows import Row, compare
from octavo.comparison.table import readable_table


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Tabulate runs: one row per setting, with the mean and standard deviation over its seeds."""

    folders: Positional[tuple[str, ...]] = ()
    """Runs, sweeps, or folders that hold them."""
    out: str | None = None
    """A folder for the table as CSV and JSON and for the plot, or one .csv, .json or .png file."""
    test: bool = False
    """Score the test split of each finished run."""
    task: Repeated = ()
    """Task files to score each finished run on."""
    skip_unknown: bool = False
    """Leave out task items with characters or words that the vocabulary lacks."""
    metric: Repeated = ()
    """More columns, such as validation/bits_per_byte or tokens_per_second."""
    x: str = "active_parameters"
    """The plot's horizontal axis: also total_parameters, seconds, any metric, or a setting such as model.context."""
    y: str | None = None
    """The plot's metric, such as test/loss. By default the first --task's accuracy, else what ranks the rows."""
    config: Repeated = ()
    """For runs with parts of your own: the files that define them. Only --test and --task need them."""
    pool_code: bool = False
    """Pool runs as seeds even if their code differs."""
    json: bool = False
    """Print one JSON value."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "compare", arguments)
    require(flags.folders, "Name the run or sweep folders to compare: octavo compare FOLDER ...")
    if flags.out:
        output_files(flags.out)  # Refuses a bad place before any scoring.
    tasks = read_tasks(joined(flags.task))
    with terminal.progress_bar("Reading") as on_progress:
        rows = compare(
            flags.folders,
            test=flags.test,
            tasks=tasks,
            skip_unknown=flags.skip_unknown,
            pool_code=flags.pool_code,
            configs=joined(flags.config),
            needs=[*joined(flags.metric), flags.x, *filter(None, [flags.y])],
            on_progress=on_progress,
        )
    if flags.json:
        terminal.print_json([row.to_json() for row in rows])
    else:
        show(rows, joined(flags.metric))
    if flags.out:
        y = flags.y or (f"{tasks[0].name}/accuracy" if tasks else None)
        save_comparison(rows, flags.out, y, flags.x)


def show(rows: Sequence[Row], more_metrics: Sequence[str] = ()) -> None:
    terminal.print_table(*readable_table(rows, more_metrics))
