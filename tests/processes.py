"""Real processes to signal and kill. They are forked from one that has done the imports, which saves seconds each."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import jax

from octavo.commands import main
from tests.helpers import mlp_config, moe_config

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["tests.processes", "octavo.api", "octavo.commands.train", "orbax.checkpoint"])
PATIENCE = 200


@contextlib.contextmanager
def running(function, *arguments, environment=None):
    """Yields a process that calls a module-level function. Its `errors()` is what it has written to stderr."""
    with tempfile.NamedTemporaryFile() as log:
        process = FORKSERVER.Process(target=_call, args=(function, arguments, environment or {}, log.name))
        process.start()
        process.errors = Path(log.name).read_text
        try:
            yield process
        finally:
            process.kill()
            process.join()
            sys.stderr.write(process.errors())


def _call(function, arguments, environment, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.update(environment)
    try:
        function(*arguments)
    except SystemExit:
        jax.distributed.shutdown()  # JAX does this at exit, which multiprocessing skips.
        raise
    jax.distributed.shutdown()


def status(process):
    process.join(PATIENCE)
    return process.exitcode


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.is_alive(), "The process ended first."
        assert time.monotonic() < deadline
        time.sleep(0.002)


def train_command(config_file, workdir, *flags):
    sys.argv = ["octavo", "train", f"--config={config_file}", f"--workdir={workdir}", *flags]
    main()


def write_config(path, make, data, overrides):
    assert make in (mlp_config, moe_config)
    call = f"{make.__name__}({str(data)!r}, {overrides!r})"
    path.write_text(f"from tests.helpers import {make.__name__}\n\ndef get_config():\n    return {call}\n")
    return path
