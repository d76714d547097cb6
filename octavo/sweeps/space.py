"""What a sweep varies, and the trials that this makes."""

import dataclasses
import itertools
import logging
import math
import random
import typing
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lm_core.config import Config
from lm_core.errors import UserError, require
from lm_core.storage.paths import PathLike
from octavo.config_files import override, setting_at
from octavo.sweeps.names import label, trial_name

log = logging.getLogger(__name__)

MAX_TRIALS = 10_000
ATTEMPTS_PER_DRAW = 30

Overrides = Mapping[str, Any]
Axis = Collection[Any] | Mapping[str, Overrides]
"""Under a dotted setting, its values. Or, under any name, labelled groups of settings that change together."""


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included. They are whole if the setting is."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        is_ordered = -math.inf < self.low < self.high < math.inf
        require(is_ordered, f"A range goes from low to high, not from {self.low} to {self.high}.")
        require(self.low > 0 or not self.log, f"A log range starts above 0, not at {self.low}.")

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def draw(self, rng: random.Random) -> float:
        low, high = self.low, self.high + self.is_whole
        value = low * (high / low) ** rng.random() if self.log else rng.uniform(low, high)
        return self.tidy(math.floor(value) if self.is_whole else value)

    def tidy(self, value: float) -> float:
        """Rounded to the few digits that matter in this range, since it becomes part of a folder's name."""
        if not self.is_whole:
            relative_width = (self.high - self.low) / max(abs(self.low), abs(self.high))
            value = float(f"{value:.{max(3, 2 - math.floor(math.log10(relative_width)))}g}")
        return min(max(value, self.low), self.high)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    grid: Mapping[str, Axis] = field(default_factory=dict)
    """Every combination of these is trained."""
    search: Mapping[str, Axis | Range] = field(default_factory=dict)
    """These are drawn together, and each draw is trained with the whole grid."""
    draws: int = 10
    """How many times the search draws."""
    sampler: Literal["random", "optuna"] = "random"
    """Optuna learns from earlier draws, and prunes those that fall behind."""
    search_seed: int = 0
    """The seed of the draws."""
    test: bool = False
    """Whether each finished trial is scored on the test split."""
    tasks: Sequence[PathLike] = ()
    """Task files that each finished trial is scored on."""
    skip_unknown: bool = False
    """Whether task items with characters outside the vocabulary are left out."""

    def __post_init__(self) -> None:
        require(self.draws > 0, f"draws must be positive, not {self.draws}.")
        require(self.sampler in ("random", "optuna"), f"sampler is 'random' or 'optuna', not {self.sampler!r}.")
        require(
            self.search or self.sampler == "random", "Optuna needs something to search: pass --search KEY=LOW:HIGH."
        )
        require(not isinstance(self.tasks, str), f"tasks is a list of files: write [{self.tasks!r}].")
        for key in self.grid.keys() & self.search.keys():
            raise UserError(f"{key} is in both the grid and the search. Keep one.")


class Trial(NamedTuple):
    name: str
    """Of its folder."""
    config: Config


Draw = dict[str, str | float]
"""For each axis of a search, the label of a choice or a number from a range."""
ShouldPrune = Callable[[int, float], bool]
"""Given a trial's step and its validation loss, whether to prune it."""


class Space:
    """A sweep applied to a config. Each axis is a range, or maps labels to overrides."""

    def __init__(self, config: Config, sweep: Sweep) -> None:
        require(sweep.grid or sweep.search, "Nothing to vary. Pass --grid KEY=V1,V2, --search or --sweep=FILE.")
        self.config, self.sweep = config, sweep
        self.grid = {key: _choices(key, axis) for key, axis in sweep.grid.items()}
        self.search = {
            key: _typed(axis, field_type(config, key)) if isinstance(axis, Range) else _choices(key, axis)
            for key, axis in sweep.search.items()
        }
        self.draws = sweep.draws if sweep.search else 1
        count = self.draws * math.prod(map(len, self.grid.values()))
        require(count <= MAX_TRIALS, f"This sweep has {count:,} trials, and the most is {MAX_TRIALS:,}. Split it.")

    def random_draw(self, number: int) -> Draw:
        """Each axis of each draw has its own generator, so asking for more draws keeps the earlier ones."""
        draw: Draw = {}
        for key, axis in self.search.items():
            rng = random.Random(f"{self.sweep.search_seed} {number} {key}")
            draw[key] = axis.draw(rng) if isinstance(axis, Range) else rng.choice(list(axis))
        return draw

    def distinct_draws(self) -> list[Draw]:
        """A draw that repeats an earlier one, as rounded values can, is replaced by a later one."""
        draws: dict[str, Draw] = {}
        for number in range(self.draws * ATTEMPTS_PER_DRAW):
            draws.setdefault(str(draw := self.random_draw(number)), draw)
            if len(draws) == self.draws:
                break
        else:
            log.warning("The search found only %d different draws, and not %d.", len(draws), self.draws)
        return list(draws.values())

    def all_trials(self) -> list[Trial]:
        """Of a grid or a random search."""
        trials = {trial.name: trial for draw in self.distinct_draws() for trial in self.trials(draw)}
        is_distinct = len({name.lower() for name in trials}) == len(trials)
        require(is_distinct, "Some values or labels differ only in case, which many file systems ignore. Rename them.")
        return list(trials.values())

    def trials(self, draw: Draw) -> list[Trial]:
        """The grid, with the values of one draw."""
        drawn = {}
        for key, value in draw.items():
            axis = self.search[key]
            drawn[key] = (label(value), {key: value}) if isinstance(axis, Range) else (str(value), axis[str(value)])
        # The order of the axes must not matter, or two workers could split the trials in two ways.
        keys = sorted(self.grid, key=lambda key: (key == "seed", key))
        points = itertools.product(*(self.grid[key].items() for key in keys))
        return [self._trial(drawn | dict(zip(keys, point, strict=True))) for point in points]

    def _trial(self, point: dict[str, tuple[str, Overrides]]) -> Trial:
        labels = {key: name for key, (name, _) in point.items()}
        overrides: dict[str, Any] = {}
        try:
            for _, changes in point.values():
                for key in overrides.keys() & changes.keys():
                    raise UserError(f"two axes both set {key}.")
                overrides |= changes
            config = override(self.config, overrides)
        except UserError as error:
            raise UserError(f"Trial {', '.join(map('='.join, labels.items()))}: {error}") from error
        return Trial(trial_name(labels, config.seed), config)

    def swept_settings(self) -> set[str]:
        ranges = {key for key, axis in self.search.items() if isinstance(axis, Range)}
        axes = [axis for axis in (self.grid | self.search).values() if not isinstance(axis, Range)]
        return ranges | {key for axis in axes for overrides in axis.values() for key in overrides}


def field_type(config: Config, dotted: str) -> tuple[Any, ...]:
    """The types that a setting takes; none if `config` has no such setting."""
    group, _, name = dotted.rpartition(".")
    owner = setting_at(config, group) if group else config
    hint = typing.get_type_hints(type(owner)).get(name) if dataclasses.is_dataclass(owner) else None
    options = typing.get_args(hint) if typing.get_origin(hint) is not tuple else ()
    return (hint, *options) if hint else ()


def _typed(numbers: Range, types: tuple[Any, ...]) -> Range:
    """0 to 1 is two values of a whole setting, and all between of any other."""
    if float in types:
        return Range(float(numbers.low), float(numbers.high), numbers.log)
    return Range(math.ceil(numbers.low), math.floor(numbers.high), numbers.log) if int in types else numbers


def _choices(key: str, axis: Axis) -> dict[str, Overrides]:
    # A set of strings has another order in each process, and workers would disagree on their shares.
    is_list = isinstance(axis, Collection) and not isinstance(axis, str | Set)
    require(is_list, f"{key} needs a list of values, not {axis!r}.")
    if isinstance(axis, Mapping):
        for name, overrides in axis.items():
            require(isinstance(overrides, Mapping), f'{key}: {name!r} needs settings, such as {{"model.dim": 64}}.')
        choices = {label(name): overrides for name, overrides in axis.items()}
    else:
        choices = {label(value): {key: value} for value in axis}
    require(choices, f"{key} has no values.")
    return choices
