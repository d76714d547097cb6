"""Following a run from Python."""

from typing import Any

from lm_core.config import Config


class Observer:
    """Follows a run and may stop it. Override what you need. Every host calls its own."""

    def on_start(self, config: Config, step: int) -> None:
        """Training begins after `step`: 0 for a new run."""

    def on_progress(self, step: int, metrics: dict[str, Any]) -> None:
        """Called after each chunk, with whatever was logged at this step."""

    def should_stop(self) -> bool:
        """Asked after each chunk and each batch of a validation. If any host says yes, all save and stop."""
        return False

    def on_stop(self, step: int) -> None:
        """The run has stopped short of its end. It is saved, and can be resumed after `step`."""
