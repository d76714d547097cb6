"""The command line, a module a command. Only this package reads argv, prints, exits or handles signals."""

import contextlib
import gc
import importlib
import os
import sys

from lm_core.errors import Diverged, UserError, require, suggest

COMMANDS = {
    "train": "Train a model, or resume its run.",
    "check": "Test a config's parts at a tiny size.",
    "eval": "Score a model on its splits or on a file.",
    "sample": "Generate text.",
    "prepare": "Tokenize a corpus ahead of training.",
    "export": "Write a model as a Hugging Face folder.",
    "routing": "Report what each expert is used for.",
    "embeddings": "Plot the token embeddings, or list a token's neighbours.",
    "sweep": "Train a grid or a random search of settings.",
    "lm_eval": "Run lm-evaluation-harness, with --model octavo.",
    "compare": "Tabulate and plot runs, with seeds pooled.",
}
OUT_OF_MEMORY = (
    "The device ran out of memory. Try a smaller batch, more --config.microbatches or --config.model.remat; "
    "`octavo train --dry_run` sizes a config, and `octavo sample --expert_cache` shrinks a sparse model."
)


def launch(command: str | None = None) -> None:
    """The entry point of a process that runs one command.

    On a CPU, XLA takes fresh memory for every call, and faulting it in page by page costs a tenth of the time. glibc
    can use huge pages, but reads that setting only at start-up, so the commands that compute most start again with it.
    """
    is_heavy = (command or "".join(sys.argv[1:2])) in ("train", "eval", "sweep", "routing")
    is_our_command_line = sys.argv[1:] == sys.orig_argv[1 - len(sys.argv) :] and "jax" not in sys.modules
    if is_heavy and is_our_command_line and sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    gc.set_threshold(100_000)  # Importing and tracing make millions of objects, and almost no garbage.
    try:
        main(command)
    finally:
        gc.freeze()  # The interpreter would search them all once more as it exits.


def main(command: str | None = None) -> None:
    """Exits with 2 for a user's mistake, and with 1 for a run that diverged."""
    arguments = sys.argv[1:]
    command = command or (arguments.pop(0) if arguments else "--help")
    if command in ("-h", "--help"):
        print("usage: octavo COMMAND [--help]\n", *(f"  {name:<12}{text}" for name, text in COMMANDS.items()), sep="\n")
    else:
        _run(command, arguments)


def _run(command: str, arguments: list[str]) -> None:
    import jax

    from octavo.commands import terminal
    from octavo.speedups import speed_up

    terminal.show_logs()
    try:
        if command == "check":  # Meshes are compared on simulated devices.
            with contextlib.suppress(RuntimeError):  # JAX has started already.
                jax.config.update("jax_num_cpu_devices", 8)
                jax.config.update("jax_platforms", "cpu")
        speed_up()
        require(command in COMMANDS, f"No command {command!r}. {suggest(command, COMMANDS)}")
        importlib.import_module(f"{__name__}.{command}").main(arguments)
    except (UserError, Diverged) as error:
        terminal.say(f"error: {error}", style="red")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        terminal.say(f"error: {error}\n{OUT_OF_MEMORY}", style="red")
        sys.exit(2)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
