"""`octavo sweep`. It never joins other hosts: each worker trains its trials on its own devices."""

import ast
import contextlib
import re
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import arg

from lm_core.config import Config
from lm_core.errors import UserError, require
from lm_core.runs.folder import is_run
from lm_core.settings import OWN, Settings
from octavo.commands import terminal
from octavo.commands.flags import ConfigFlags, parse, pop_config
from octavo.commands.progress import TrainingDisplay
from octavo.commands.repeated import Repeated, joined
from octavo.comparison.rows import compare
from octavo.comparison.table import readable_table
from octavo.config_files import load_config, setting_at
from octavo.sweeps.running import TrialStatus, default_sweep_workdir, load_sweep, sweep
from octavo.sweeps.space import Range, Space, Sweep, field_type

WORDS = {"none": None, "true": True, "false": False}


@dataclass(frozen=True, kw_only=True)
class Flags(Sweep):
    """Train many variants of --config=FILE, or those of --sweep=FILE, one per folder. The same command resumes."""

    # These three are text here, and add to those of the sweep file.
    grid: Repeated = ()  # type: ignore[assignment]
    """KEY=V1,V2 for each setting. Every combination is trained."""
    search: Repeated = ()  # type: ignore[assignment]
    """KEY=LOW:HIGH, KEY=LOW:HIGH:log or KEY=V1,V2. They are drawn together, and each draw gets the whole grid."""
    tasks: Annotated[Repeated, arg(name="task")] = ()  # type: ignore[assignment]
    """Task files to score each finished trial on."""
    config: ConfigFlags
    workdir: str
    """The folder that holds the trials, or a gs:// address."""
    worker: str = "0/1"
    """I/N: this machine is worker I, counted from 0, of N that see the same workdir."""
    dry_run: bool = False
    """Check the trials and list them, and train nothing."""
    json: bool = False
    """Print one JSON value: each trial's folder and status."""

    def __post_init__(self) -> None:
        """The sweep is checked once its axes are parsed."""


class _Display(TrainingDisplay):
    def on_start(self, config: Config, step: int) -> None:
        self.latest.clear()
        for task in self.bar.task_ids:
            self.bar.remove_task(task)
        super().on_start(config, step)


def main(arguments: list[str]) -> None:
    flags, over = _parse(arguments)
    worker = re.fullmatch(r"(\d+)/(\d+)", flags.worker)
    if not worker:
        raise UserError(f"--worker is I/N, such as 0/4 for the first of four, not {flags.worker!r}.")
    with _Display() as display:
        share = int(worker[1]), int(worker[2])
        trials = sweep(flags.config, over, flags.workdir, worker=share, dry_run=flags.dry_run, observer=display)
    _report(trials, flags)
    if any(trial.status == "failed" for trial in trials):
        sys.exit(1)


def _parse(arguments: list[str]) -> tuple[Flags, Sweep]:
    name, arguments = pop_config(arguments)
    file, arguments = pop_config(arguments, "--sweep")
    require(name or file or {"-h", "--help"} & set(arguments), "Pass --config=FILE and --grid, or --sweep=FILE.")
    base = load_sweep(file) if file else Sweep()
    lists: dict[str, Any] = {"grid": (), "search": (), "tasks": ()}
    config, workdir = load_config(name or file or "moe"), default_sweep_workdir(file or name or "moe")
    flags = parse(Flags, "sweep", arguments, Flags(config=config, workdir=workdir, **vars(base) | lists))
    over = Sweep(
        grid={**base.grid, **_axes(flags.config, joined(flags.grid), takes_ranges=False)},
        search={**base.search, **_axes(flags.config, joined(flags.search), takes_ranges=True)},
        tasks=[*base.tasks, *joined(flags.tasks)],
        **{key: getattr(flags, key) for key in vars(base).keys() - lists.keys()},
    )
    require(
        over.search or (over.draws, over.search_seed) == (base.draws, base.search_seed),
        "--draws and --search_seed need something to draw: pass --search KEY=LOW:HIGH.",
    )
    require(
        over.tasks or flags.skip_unknown == base.skip_unknown,
        "--skip_unknown applies to tasks. Pass --task too, or leave it out.",
    )
    swept = Space(flags.config, over).swept_settings()
    for key in (a.removeprefix("--config.").partition("=")[0] for a in arguments if a.startswith("--config.")):
        if any(f"{key}.".startswith(f"{other}.") for other in swept):
            terminal.say(f"--config.{key} has no effect on the trials where the sweep sets it.", style="yellow")
    return flags, over


def _axes(config: Config, texts: list[str], takes_ranges: bool) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for text in texts:
        key, _, values = text.removeprefix("config.").partition("=")
        require(key and values, f"Write KEY=V1,V2 with no spaces, such as seed=0,1,2, not {text!r}.")
        require(key not in axes, f"{key} is given twice. Put its values in one list: {key}=V1,V2.")
        types = field_type(config, key)
        if str not in types and (ends := re.fullmatch(r"([^:,]+):([^:,]+)(:log)?", values)):
            require(takes_ranges, f"{text} is a range. Pass it to --search, or list the values.")
            low, high = (_value(end, types) for end in ends.group(1, 2))
            require({type(low), type(high)} <= {int, float}, f"The ends of {text} must be numbers.")
            axes[key] = Range(low, high, log=bool(ends[3]))
        else:
            # Commas inside brackets belong to one value: [0.5],[0.8,0.9].
            items = re.split(r",(?![^(\[]*[)\]])", values)
            require(all(items), f"{text} has an empty value. Write KEY=V1,V2 with no spaces.")
            own = setting_at(config, key)  # A part that the config has already keeps its settings.
            is_own = [isinstance(own, Settings) and item.strip() == type(own).__name__ for item in items]
            axes[key] = [own if kept else _value(item.strip(), types) for item, kept in zip(items, is_own, strict=True)]
    return axes


def _value(text: str, types: tuple[Any, ...]) -> Any:
    """Text stays text for a setting that takes it. The config refuses a value of the wrong type, by name."""
    if text.lower() in WORDS and (str not in types or (text == "None" and type(None) in types)):
        return WORDS[text.lower()]
    for kind in types:
        if isinstance(kind, type) and issubclass(kind, Settings):
            return _part(text, kind)
    if str not in types:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(text)
    return text


def _part(name: str, kind: type[Settings]) -> Settings:
    """The class of that name with its defaults: the user's own, or else Octavo's."""
    for stored in (OWN + name, name):
        with contextlib.suppress(UserError, TypeError):
            return kind.from_json({"type": stored})
    raise UserError(
        f"{name!r} names no {kind.__name__} that works with its defaults. Give a class name, "
        "or list the objects themselves in a sweep file: --sweep=FILE."
    )


def _report(trials: list[TrialStatus], flags: Flags) -> None:
    runs = [trial.folder for trial in trials if is_run(trial.folder)]
    if flags.json:
        terminal.print_json([{"folder": str(trial.folder), "status": trial.status} for trial in trials])
    elif flags.dry_run:
        terminal.print_table(("trial", "status"), ((trial.folder.name, trial.status) for trial in trials))
    elif runs:
        terminal.print_table(*readable_table(compare(runs)))
    counts = ", ".join(f"{count} {status}" for status, count in Counter(trial.status for trial in trials).items())
    terminal.say(f"Trials in {flags.workdir}: {counts or 'none yet'}.")
