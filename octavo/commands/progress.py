"""Training in the terminal: a progress bar, or in a log file an occasional line."""

import datetime
import signal
import time
from typing import Any

import jax
from rich import progress

from lm_core.backend import hosts
from lm_core.backend.devices import whole_devices
from lm_core.config import Config
from octavo.commands import terminal
from octavo.commands.signals import StopOnSignal

SECONDS_BETWEEN_LINES = 10


class TrainingDisplay(StopOnSignal):
    def __init__(self) -> None:
        super().__init__()
        self.bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=terminal.console,
            disable=not terminal.console.is_terminal,
        )
        self.latest: dict[str, Any] = {}
        self.printed_at = float("-inf")

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
        super().__exit__(kind, *details)

    def on_start(self, config: Config, step: int) -> None:
        super().on_start(config, step)
        self.steps = config.steps
        self.task = self.bar.add_task("compiling", total=config.steps, completed=step)
        if not hosts.is_first():
            return
        if step >= config.steps:
            terminal.say(f"This run has finished its {step:,} steps.")
            return
        devices = f"{len(whole_devices())} x {jax.devices()[0].device_kind}"
        terminal.say(f"{f'Resuming after step {step:,}' if step else 'Training'} on {devices} in {config.model.dtype}.")
        self.bar.start()

    def on_stop(self, step: int) -> None:
        self.signal = self.signal or signal.SIGTERM  # Another host had the signal.
        terminal.say(f"Stopped and saved at step {step:,} of {self.steps:,}. The same command resumes the run.")

    def on_progress(self, step: int, metrics: dict[str, Any]) -> None:
        self.latest |= metrics
        formats = {
            "train/loss": "loss {:.3f}",
            "validation/loss": "validation {:.3f}",
            "train/epochs": "epoch {:,.2f}",
            "tokens_per_second": "{:,.0f} tokens/s",
        }
        status = "  ".join(text.format(self.latest[name]) for name, text in formats.items() if name in self.latest)
        self.bar.update(self.task, completed=step, description=status)
        is_due = step == self.steps or time.monotonic() - self.printed_at > SECONDS_BETWEEN_LINES
        if self.bar.disable and metrics and is_due and hosts.is_first():
            seconds = self.bar.tasks[-1].time_remaining
            left = f"  {datetime.timedelta(seconds=seconds)} left" if seconds else ""
            terminal.say(f"step {step:,}/{self.steps:,}  {status}{left}")
            self.printed_at = time.monotonic()
