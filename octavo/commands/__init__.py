"""The command line, a module a command. Only this package reads argv, prints, exits or handles signals."""

import importlib
import os
import sys

import jax

from lm_core.errors import Diverged, UserError, require, suggest
from lm_core.paths import cache_folder
from octavo.commands import terminal

COMMANDS = {
    "train": "Train a model, or resume its run.",
    "eval": "Score a model on its splits or on a file.",
    "sample": "Generate text.",
    "prepare": "Tokenize a corpus ahead of training.",
    "export": "Write a model as a Hugging Face folder.",
    "routing": "Report what each expert is used for.",
    "embeddings": "Plot the token embeddings, or list a token's neighbours.",
    "sweep": "Train a grid or a random search of settings.",
    "compare": "Tabulate and plot runs, with seeds pooled.",
}


def main(command: str | None = None) -> None:
    """Exits with 2 for a user's mistake, and with 1 for a run that diverged."""
    arguments = sys.argv[1:]
    command = command or (arguments.pop(0) if arguments else "--help")
    if command in ("-h", "--help"):
        print("usage: octavo COMMAND [--help]\n", *(f"  {name:<12}{text}" for name, text in COMMANDS.items()), sep="\n")
        return
    terminal.show_logs()
    _cache_compilations()
    try:
        require(command in COMMANDS, f"No command {command!r}. {suggest(command, COMMANDS)}")
        importlib.import_module(f"{__name__}.{command}").main(arguments)
    except (UserError, Diverged) as error:
        terminal.say(f"error: {error}", style="red")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _cache_compilations() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
