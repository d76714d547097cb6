"""Progress through a pass over the input, counted in bytes on disk."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOGS = 5.0

OnProgress = Callable[[str, int, int], None]
"""Called with the name of a pass, the bytes that it has read, and its total."""


class Meter:
    """Without `on_progress`, it logs a line every few seconds."""

    def __init__(self, on_progress: OnProgress | None = None) -> None:
        self.on_progress = on_progress or self._log
        self.logged_at = time.monotonic()
        self.start("Reading", 0)

    def start(self, stage: str, total: int) -> None:
        self.stage, self.done, self.total = stage, 0, total

    def advance(self, size: int) -> None:
        self.done = min(self.done + size, self.total)
        self.on_progress(self.stage, self.done, self.total)

    def _log(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() - self.logged_at >= SECONDS_BETWEEN_LOGS:
            log.info(f"{stage}: {done / max(total, 1):.0%} of {total / 1e6:,.0f} MB")
            self.logged_at = time.monotonic()


QUIET = Meter(lambda stage, done, total: None)
"""For a look into a file that is no part of a pass."""
