"""Flags that several commands share, and how flags are parsed."""

import argparse
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import tyro

import octavo
from lm_core.hosts import join_hosts

T = TypeVar("T")


def parse(flags: type[T], command: str, arguments: list[str], default: T | None = None) -> T:
    """Fills a dataclass from the command line. Its fields' docstrings are the help."""
    return tyro.cli(
        flags,
        prog=f"octavo {command}",
        args=arguments,
        default=default or tyro.MISSING_NONPROP,
        use_underscores=True,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.AvoidSubcommands),
    )


def pop_config(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Takes out `--config`, which decides what the `--config.*` flags are."""
    parser = argparse.ArgumentParser(prog="octavo", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    known, rest = parser.parse_known_args(arguments)
    return known.config, rest


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: str
    """A run folder, a Hugging Face folder or a hub id."""
    step: str = "latest"
    """latest, best or a step's number."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Precision to compute in, in place of the model's own."""
    kernel: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """Whose grouped matmul and attention to use; "cpu" runs anywhere."""
    seq_len: int | None = None
    """Tokens in a scoring window. By default a run's own, and an imported model's context up to 2,048."""
    config: str | None = None
    """For a run with a router of your own: the file that defines it."""
    json: bool = False
    """Print one JSON value."""

    def load(self, **options: Any) -> octavo.Model:
        join_hosts()
        return octavo.load(
            self.model,
            step=self.step,
            dtype=self.dtype,
            kernel=self.kernel,
            seq_len=self.seq_len,
            config=self.config,
            **options,
        )
