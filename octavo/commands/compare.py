"""`octavo compare`"""

from dataclasses import dataclass, field
from typing import Annotated

from tyro.conf import OmitArgPrefixes, Positional, arg

from lm_core.errors import require
from lm_core.inference.tasks import read_tasks
from octavo.commands import terminal
from octavo.commands.flags import parse
from octavo.commands.repeated import Repeated, joined
from octavo.comparison.files import output_files, save_comparison
from octavo.comparison.plot import PlotAxes
from octavo.comparison.rows import compare
from octavo.comparison.table import readable_table
from octavo.sweeps.outcome import Evaluation


@dataclass(frozen=True, kw_only=True)
class Flags(Evaluation):
    """Tabulate runs: one row per setting, with the mean and standard deviation over its seeds."""

    folders: Positional[tuple[str, ...]] = ()
    """Runs, sweeps, or folders that hold them."""
    tasks: Annotated[Repeated, arg(name="task")] = ()  # type: ignore[assignment]
    """Task files to score each finished run on. The first one's accuracy becomes the default of --y."""
    out: str | None = None
    """A folder for the table as CSV and JSON and for the plot, or one .csv, .json or .png file."""
    metric: Repeated = ()
    """More columns, such as validation/bits_per_byte or tokens_per_second."""
    axes: OmitArgPrefixes[PlotAxes] = field(default_factory=PlotAxes)
    config: Repeated = ()
    """For runs with parts of your own: the files that define them. Only --test and --task need them."""
    pool_code: bool = False
    """Pool runs as seeds even if their code differs."""
    json: bool = False
    """Print one JSON value."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "compare", arguments)
    require(flags.folders, "Name the run or sweep folders to compare: octavo compare FOLDER ...")
    files = output_files(flags.out) if flags.out else []  # A bad place is refused before any scoring.
    require(
        flags.axes == PlotAxes() or any(file.suffix == ".png" for file in files),
        "--x and --y are the axes of the plot. Pass a folder or a .png file as --out, or leave them out.",
    )
    tasks = read_tasks(joined(flags.tasks))
    require(tasks or not flags.skip_unknown, "--skip_unknown applies to tasks. Pass --task too, or leave it out.")
    with terminal.progress_bar("Reading") as on_progress:
        rows = compare(
            flags.folders,
            test=flags.test,
            tasks=tasks,
            skip_unknown=flags.skip_unknown,
            pool_code=flags.pool_code,
            configs=joined(flags.config),
            needs=[*joined(flags.metric), *filter(None, vars(flags.axes).values())],
            on_progress=on_progress,
        )
    if flags.json:
        terminal.print_json([row.to_json() for row in rows])
    else:
        terminal.print_table(*readable_table(rows, joined(flags.metric)))
    if flags.out:
        y = flags.axes.y or (f"{tasks[0].name}/accuracy" if tasks else None)
        save_comparison(rows, flags.out, y, flags.axes.x)
