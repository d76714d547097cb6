"""Flags that several commands share, and how flags are parsed."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Annotated, TypeVar

import tyro

from lm_core.backend.hosts import join_hosts
from lm_core.config import Config
from octavo.config_files import setting_at
from octavo.loading import LoadOptions, load
from octavo.model import Model

T = TypeVar("T")
ConfigFlags = Annotated[Config, tyro.conf.FlagConversionOff]


def parse(flags: type[T], command: str, arguments: list[str], default: T | None = None) -> T:
    """Fills a dataclass from the command line. Its fields' docstrings are the help."""
    return tyro.cli(
        flags,
        prog=f"octavo {command}",
        args=[part for argument in _with_values(arguments, default) for part in argument],
        default=default or tyro.MISSING_NONPROP,
        use_underscores=True,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.AvoidSubcommands),
    )


def _with_values(arguments: list[str], default: object) -> Iterator[list[str]]:
    """Lets a switch under `--config` stand alone or take true or false, and a list of numbers have commas."""
    for argument, following in itertools.pairwise([*arguments, "--"]):
        name, has_value, value = argument.partition("=")
        current = setting_at(default, name[2:])
        is_setting = name.startswith("--config.")
        if is_setting and isinstance(current, bool) and (has_value or following.startswith("-")):
            yield [name, value.capitalize() if has_value else "True"]
        elif is_setting and has_value and isinstance(current, tuple) and not any(isinstance(x, str) for x in current):
            yield [name, *filter(None, value.strip("()[]").replace(" ", "").split(","))]
        else:
            yield [argument]


def pop_config(arguments: list[str], flag: str = "--config") -> tuple[str | None, list[str]]:
    """Takes out the flag that names a config file, since that file decides the other flags and their defaults."""
    parser = argparse.ArgumentParser(prog="octavo", add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="config")
    known, rest = parser.parse_known_args(arguments)
    return known.config, rest


@dataclass(frozen=True, kw_only=True)
class ModelFlags(LoadOptions):
    """A command hides the options that it has no use for, with `Suppress`."""

    model: str
    """A run folder, a Hugging Face folder or a hub id."""
    json: bool = False
    """Print one JSON value."""

    def load(self) -> Model:
        join_hosts()
        return load(self.model, **{field.name: getattr(self, field.name) for field in fields(LoadOptions)})
