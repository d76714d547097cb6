"""The command line, one module per command. Only this package reads argv, prints, exits or handles signals."""

import contextlib
import gc
import importlib
import os
import sys
from types import ModuleType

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
FULL_TRACEBACK = "For the whole traceback, set OCTAVO_TRACEBACK=1."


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
    # After a read has failed and been reported, TensorStore's other reads would each print a traceback.
    sys.unraisablehook = lambda it: "Event loop is closed" in str(it.exc_value) or sys.__unraisablehook__(it)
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
    loaded_before = dict(sys.modules)
    try:
        if command == "check":  # Meshes are compared on simulated devices.
            with contextlib.suppress(RuntimeError):  # JAX has started already.
                jax.config.update("jax_num_cpu_devices", 8)
                jax.config.update("jax_platforms", "cpu")
        speed_up()
        require(command in COMMANDS, f"No command {command!r}. {suggest(command, COMMANDS)}")
        importlib.import_module(f"{__name__}.{command}").main(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        loaded = [module for name, module in list(sys.modules.items()) if loaded_before.get(name) is not module]
        if os.environ.get("OCTAVO_TRACEBACK") or not (message := _explain(error, loaded)):
            raise
        terminal.say(f"error: {message}", style="red")
        sys.exit(1 if isinstance(error, Diverged) else 2)


def _explain(error: Exception, loaded: list[ModuleType]) -> str | None:
    """None for what can only be a bug in Octavo, whose traceback is needed. `loaded` is what the command imported."""
    from octavo.config_files import MODULE_PREFIX
    from octavo.mistakes import is_users_class, octavos_line, summary, users_line

    if isinstance(error, UserError | Diverged):
        return str(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
        return f"{summary(error)}\n{OUT_OF_MEMORY}"
    if line := users_line(error):
        return f"{line}\n{summary(error)}\n{FULL_TRACEBACK}"
    if isinstance(error, OSError):
        return str(error)
    if isinstance(error, OverflowError):
        return f"A number in the flags or the config is too large: {error}."
    if isinstance(error, UnicodeEncodeError):
        return f"{error}. Pass text and paths as UTF-8, and set PYTHONUTF8=1."
    files = [module for module in loaded if getattr(module, "__name__", "").startswith(MODULE_PREFIX)]
    if parts := sorted({value.__name__ for file in files for value in vars(file).values() if is_users_class(value)}):
        cause = f"Octavo may have got something that it cannot use from your {', '.join(parts)}."
        return f"{octavos_line(error)}\n{summary(error)}\n{cause} {FULL_TRACEBACK}"
    return None
