"""SIGTERM and Ctrl-C: save, then exit with 128 plus the signal's number."""

import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Self

import jax

from lm_core.config import Config
from lm_core.training.observer import Observer
from octavo.commands import terminal

SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 2.0


class StopOnSignal(Observer):
    """A context manager, and an observer that stops a run at a signal. Leaving the context then exits the process.

    Until the trainer first asks `should_stop` there is nothing to save, so a signal ends the process at once.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self.is_training = False
        self._signalled_at = 0.0

    def __enter__(self) -> Self:
        self._left = threading.Event()
        signalled, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        threading.Thread(target=self._watch, args=(signalled,), daemon=True).start()
        self._earlier_pipe = signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)
        self._earlier_handlers = {number: signal.signal(number, self._handle) for number in SIGNALS}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._earlier_pipe)
        os.close(self._pipe)
        self._left.set()
        if self.signal and kind is None:
            sys.exit(128 + self.signal)

    def on_start(self, config: Config, step: int) -> None:
        self.is_training = False

    def should_stop(self) -> bool:
        self.is_training = True
        return self.signal is not None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
            # A host that left by itself would wait for the others at exit, so the watcher ends it.
            if not self.is_training and not jax.distributed.is_initialized():
                sys.exit(128 + number)
        # Launchers pass a signal on to a process that has had it already. Only a person sends another much later.
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            _quit(number, "Stopped without waiting for the save. The same command resumes from the last checkpoint.")

    def _watch(self, signalled: int) -> None:
        """Python handles a signal only once a compiler or a tokenizer returns. This thread hears of it at once."""
        with open(signalled, "rb", buffering=0) as pipe:
            while received := pipe.read(1):
                if received[0] not in SIGNALS:
                    continue
                if self.is_training:
                    terminal.say("Saving, then stopping.")
                    continue
                terminal.say("Stopping while starting up, with nothing to save. The same command goes on.")
                if not self._left.wait(GRACE_SECONDS) and not self.is_training:
                    _quit(received[0])


def _quit(number: int, message: str = "") -> None:
    terminal.console.show_cursor()
    if message:
        terminal.say(message)
    os._exit(128 + number)
